"""`pytest --infinishim`. Every pytest run loads this module, so it imports nothing more until it is asked."""

from collections.abc import Iterator

import pytest

_ROUTES = ("canonical", "legacy")
_MARKER = "infinishim_both_routes"
_FIXTURE = "infinishim_route"


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("infinishim", "legacy *_infinilm operators").addoption
    add("--infinishim", action="store_true", help="Route and record legacy calls, and list their sites at the end.")
    add("--infinishim-ledger", metavar="DIR", help="Also keep the ledger, in this folder.")
    add("--infinishim-fail-on-fallback", action="store_true", help="Fail if a call ran on the legacy route.")
    add("--infinishim-baseline", metavar="FILE", help="Fail if a test reached a site that is not listed here.")
    add("--infinishim-target", metavar="NAME", help="Hold calls to this target's contract, such as infiniops or fa2.")


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py, which may import `infini.ops`."""
    if _is_on(early_config.known_args_namespace):
        from infinishim.compat import install, uninstall
        from infinishim.compat.children import install_in_children

        if (target := early_config.known_args_namespace.infinishim_target) is not None:
            _hold_to(target, early_config)
        install()
        install_in_children()
        early_config.add_cleanup(uninstall)


def _hold_to(target: str, config: pytest.Config) -> None:
    """For the process, and through the environment for its children."""
    from infinishim.canonical.targets import target_named
    from infinishim.core.policy import process_policy, variable
    from infinishim.routing import configure

    try:
        target_named(target)
    except ValueError as error:
        raise pytest.UsageError(f"--infinishim-target: {error}") from None
    before, environment = process_policy().target, pytest.MonkeyPatch()
    configure(target=target)
    environment.setenv(variable("target"), target)
    config.add_cleanup(environment.undo)
    config.add_cleanup(lambda: configure(target=before))


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", f"{_MARKER}: run the test once on the canonical route and once on legacy")
    if _is_on(config.option):
        from infinishim.audit.pytest_session import Session

        config.pluginmanager.register(Session(config), "infinishim-session")


def _is_on(options: object) -> bool:
    endings = ("", "_ledger", "_fail_on_fallback", "_baseline", "_target")
    return any(getattr(options, f"infinishim{ending}", None) not in (None, False) for ending in endings)


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if _FIXTURE not in metafunc.fixturenames and metafunc.definition.get_closest_marker(_MARKER):
        metafunc.fixturenames.insert(0, _FIXTURE)
    if _FIXTURE in metafunc.fixturenames:
        metafunc.parametrize(_FIXTURE, _ROUTES, indirect=True)


def pytest_itemcollected(item: pytest.Item) -> None:
    """After parametrising, pytest forgets the fixtures that a test's signature does not lead to."""
    if isinstance(item, pytest.Function) and _FIXTURE not in item.fixturenames and item.get_closest_marker(_MARKER):
        item.fixturenames.insert(0, _FIXTURE)


@pytest.fixture
def infinishim_route(request: pytest.FixtureRequest) -> Iterator[str]:
    """Runs the test twice. As "canonical", no call may fall back; as "legacy", every legacy call does."""
    from infinishim.core.policy import scoped
    from infinishim.routing import policy

    if not hasattr(request, "param"):
        pytest.fail(f"{_MARKER} needs a test that pytest can parametrise, which a unittest.TestCase's is not")
    forced = policy(providers=[], fallback=True) if request.param == "legacy" else policy(fallback=False)
    with forced, scoped(by_fixture=True):
        yield request.param
