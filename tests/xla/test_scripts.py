"""`samestep run` on XLA."""

import pytest

from benchmarks import scripts
from tests.scripts import support
from tests.support import env_python


def test_cuda_is_xlas_device(tmp_path):
    script = support.write(tmp_path, support.CUDA_SURFACE)
    support.samestep_run(script, "--backend", "xla", args=["xla"])


@pytest.mark.parametrize("backend", ["xla", "xla:spmd"])
def test_an_optimizer_is_ported_whenever_it_is_built(backend, tmp_path):
    script = support.write(tmp_path, support.RESUMING)
    support.assert_trains_like_plain_torch(script, "--backend", backend)


def test_lightning_trains_on_xla_and_asks_no_server_about_tpus(tmp_path):
    offline = """if True:
    import os, sys
    def end_before_any_lookup(event, arguments):
        if event in ("socket.getaddrinfo", "socket.connect"):
            os._exit(9)
    sys.addaudithook(end_before_any_lookup)
"""
    example = (scripts.SCRIPTS / "with_lightning.py").read_text()
    done = support.samestep_run(support.write(tmp_path, example, offline), "--backend", "xla")
    theirs = scripts.plain(scripts.CASES["with_lightning"], env_python("main"))
    assert scripts.gap(scripts.ending_in(tmp_path, done.stdout), theirs) <= scripts.WEIGHTS_WITHIN
