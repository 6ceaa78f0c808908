"""Fork hooks come with the first object that needs them."""

import pytest

from tests.support import run_script

pytestmark = [pytest.mark.posix, pytest.mark.slow]


def test_importing_registers_no_hook_and_each_is_registered_once(tmp_path):
    source = """
        import os
        register, ours = os.register_at_fork, []

        def record(**hooks):
            ours.extend(hook for hook in hooks.values() if str(getattr(hook, "__module__", "")).startswith("vecenv"))
            register(**hooks)

        os.register_at_fork = record
        import vecenv
        for name in vecenv.__all__:
            getattr(vecenv, name)
        assert not ours, ours
        for _ in range(2):
            with vecenv.make("CartPole-v1") as envs:
                vecenv.ReplayBuffer(9, envs.single_observation_space, envs.single_action_space)
        assert ours and len(set(ours)) == len(ours), ours
    """
    run_script(tmp_path, source)
