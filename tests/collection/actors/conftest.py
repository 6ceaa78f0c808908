import pytest

import vecenv
from tests.collection.policies import Indexed, Marking
from tests.support import slow


@pytest.fixture(params=["dummy", slow("subproc"), slow("shmem")])
def backend(request):
    return request.param


@pytest.fixture
def actors_of():
    """Four `Indexed` envs on two actors, which are closed afterwards."""
    made = []

    def actors_of(make_policy=Marking, env=Indexed, num_envs=4, backend="shmem", **options):
        options = {"seed": 0, "num_workers": 2, **options}
        made.append(vecenv.Actors(env, num_envs, make_policy, backend=backend, **options))
        if env is Indexed and "wrappers" not in options:
            made[-1].set_attr("index", list(range(num_envs)))  # which a rebuilt env gets too
        return made[-1]

    yield actors_of
    for actors in made:
        actors.close(terminate=True)
