import pytest


@pytest.fixture
def closing():
    """`closing(envs)` returns `envs`, and closes them after the test."""
    opened = []

    def closing(envs):
        opened.append(envs)
        return envs

    yield closing
    for envs in opened:
        envs.close()


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    return tmp_path / "datasets"


@pytest.fixture
def one_torch_thread():
    """On networks this small, more threads only fight the workers for cores."""
    import torch

    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
