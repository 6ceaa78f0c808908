"""What becomes of a test that lacks an optional package: it is skipped, or with --require-extras it fails."""

import importlib.util
import re

# By the names that they are imported under.
OPTIONAL = {
    *("numba", "lz4", "h5py", "torch", "jax", "ml_dtypes", "ray", "matplotlib", "scipy", "tensorboard"),
    *("stable_baselines3", "tianshou", "minari", "pettingzoo", "build", "jupyter_client"),
    *("ale_py", "mujoco", "minigrid", "cv2", "pygame", "gymnasium_robotics", "mo_gymnasium", "mpe2"),
    *("array_api_compat", "av", "pyarrow", "envpool", "shimmy", "supersuit", "griffe"),
}


def judged(report, node):
    """The report of a module's import or of a test, with its outcome changed where a package was missing."""
    if node.config.getoption("--require-extras"):
        reason = str(report.longrepr) if report.skipped and not hasattr(report, "wasxfail") else ""
        if re.search("could not import|not installed", reason):
            report.outcome, report.longrepr = "failed", f"with --require-extras, this may not be skipped: {reason}"
    elif report.failed:
        # In the text, since the import may have failed in a worker or in a script.
        named = set(re.findall(r"No module named \\?'?(\w+)", report.longreprtext + report.capstderr))
        if missing := sorted(name for name in named & OPTIONAL if not importlib.util.find_spec(name)):
            report.outcome, report.longrepr = "skipped", (str(node.path), 0, f"{', '.join(missing)}: not installed")
    return report
