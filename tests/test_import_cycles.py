import graphlib

import grimp


def test_no_module_imports_itself_through_others():
    """`make lint` compares only siblings, so it misses a cycle through a package's `__init__.py`."""
    graph = grimp.build_graph("runyard", cache_dir=None)  # with imports in functions and for type checkers
    assert "runyard.train.parallel.fsdp" in graph.find_modules_directly_imported_by(
        "runyard.train.engine.trainer"
    )
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    graphlib.TopologicalSorter(imports).prepare()  # raises a CycleError that names the modules
