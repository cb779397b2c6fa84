"""To a script, "cuda" is the backend's device, and it trains on no other."""

from tests.scripts.support import CUDA_SURFACE, assert_refused, samestep_run, write


def test_cuda_is_the_backends_device(tmp_path):
    samestep_run(write(tmp_path, CUDA_SURFACE), "--backend", "cpu", args=["cpu"])


def test_what_needs_cuda_itself_is_refused(tmp_path):
    assert_refused(write(tmp_path, "torch.cuda.mem_get_info()  # here"), saying="needs CUDA itself")


def test_a_script_that_stays_on_the_host_is_refused(tmp_path):
    source = """
    for x, y in loader:
        F.cross_entropy(model(x), y).backward()
        try:
            optimizer.step()  # here
        except Exception:
            pass
    """
    script = write(tmp_path, source)
    env = {"SAMESTEP_SIMULATED_DEVICE": "1"}
    assert_refused(script, "--backend", "accelerator", saying="parameters on cpu", env=env)
