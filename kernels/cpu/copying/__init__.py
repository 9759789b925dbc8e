"""The strided-copy engine, which serves every data movement."""
