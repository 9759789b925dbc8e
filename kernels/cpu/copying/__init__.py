"""The strided-copy engine, which serves Transpose, Slice, Concat, Pad and every other op that only moves data.

It sees elements as bytes of some width, so one compiled task serves all dtypes of that width. From small to large:
`runs` copies contiguous bytes, `tiles` shuffles elements in registers, `boxes` has the tasks that loop over tiles, and
`planning` chooses among them.
"""
