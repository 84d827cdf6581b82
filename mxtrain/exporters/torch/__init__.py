"""The way out to PyTorch: source files, or a module that is made from the same source.

    steps.py     each node as an expression (expressions.py, helpers.py) or as a call of a layer (layers.py)
    groups.py    a Symbol's steps in groups, by their names
    tree.py      the modules, each with its layers, its parameters and the statements of its `forward`
    classes.py   one class for all modules that differ only in their sizes (forward.py writes the method)
    source.py    the file, which module.py runs

Only `export` may be imported without PyTorch.
"""
