import subprocess
import sys

_LOG_TWO_ERRORS = """
import logging
from tectum.runtime.logs import configure_logging

configure_logging("decode", "info", "text")
for cause in ['Failed "execute_batch": (<SendStatusFromServerOperation>,)', "a real fault"]:
    logging.getLogger("grpc._cython.cygrpc").error("raised", exc_info=RuntimeError(cause))
"""


def test_a_caller_that_leaves_during_its_status_is_no_error_and_grpcs_others_are():
    log = subprocess.run([sys.executable, "-c", _LOG_TWO_ERRORS], capture_output=True, text=True)
    assert "a real fault" in log.stderr
    assert "execute_batch" not in log.stderr
