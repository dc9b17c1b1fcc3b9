"""Checks for the packages of an optional extra, before the work that needs them begins."""

from importlib.util import find_spec

from adaptgrit.errors import InputError


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Raise `InputError`, with the command that installs `extra`, unless all `modules` can be imported."""
    if missing := [module for module in modules if not find_spec(module)]:
        raise InputError(
            f"{purpose} needs {', '.join(missing)}, which a plain install leaves out.\n"
            f'Install the extra with `pip install "adaptgrit[{extra}]"`.'
        )
