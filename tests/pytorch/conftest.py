def pytest_ignore_collect(collection_path, config):
    """Collecting these files imports PyTorch, which takes seconds, and all their tests are slow ones."""
    if collection_path.name.startswith("test_torch_") and config.option.markexpr == "not slow":
        return True
    return None
