"""Nets: blobs, the ops between them, and the params that they own.

`nodes` and `state` define the parts, `core` holds them, and the other modules copy, bind, print and save a `NetCore`.
`Net` joins those modules to the core as its public methods.

A member with a leading underscore is hidden from users, and may change. These are the ones that opframe's other
packages use, and so the graph's *internal interface*. The rest are private to this package.

Reading a net
    net._ops              the list of its ops, in an order in which they can run
    net._blobs            every blob, by its name
    net._inputs           the blobs that are fed, by their names
    net._outputs          by the name of the output, which need not be that of its blob
    net._updates          from a param's blob to the blob that it becomes after a run
    net._gradients        from each gradient that `of.grad` gave for a param to that param's blob
    net._checks           `(blob, op, position)` for each input whose bounds must be checked though `op` is decomposed
    net._decided          the names of the sizes that an op's data decide
    net.params._cells     the `Param` that holds each param's value, by its name
    net.params._turn      the lock that is held by whoever changes the params
    blob._op              the op that makes it, or None for an input, a param or a constant
    blob._held            a param's `Param`; a constant's `Stored`, or its elements if they are sizes; or else None
    op._schema            its declaration and its rules
    op._key               its identity; unlike `op.type`, it tells a plugin from the built-in op of the same name
    op._typed             the call as inference has checked it: types, attributes and the sizes that they bind

Appending to a net
    net._add              check a call of the op with this key, append it, and give its output
    net._append           append a call that is checked already
    net._constant         add a constant, from its type and what it holds
    net._as_blob          check a user's blob, or make a constant of any other value
    net._add_param        add a param whose `Param` exists already
    net._new_blob         add a blob that has only a type
    net._added_at         `with` it, new ops name this origin in their errors; `net._origin` is the current one
    net._all_or_nothing   `with` it, an exception takes back what was appended
    net._widens           while it is true, new float32 params and constants become float64, for a gradient check

Names
    net._check_own        refuse anything but a blob of this net
    net._by_name          find the blobs that a user asks for; an output's name wins over a blob's
    net._find_param       find a blob where a param is expected; a param's name wins over an output's
    net._fresh_name       make up a name for a blob, avoiding also those in `net._reserved`
    net._fresh_size       make up a symbolic size, avoiding those in `net._size_names`
    net._rename           give an op's output another name

A pass does not edit a net. It builds another with a `Copier`, usually through `rewriting.rewrite` or `replace_ops`.
"""
