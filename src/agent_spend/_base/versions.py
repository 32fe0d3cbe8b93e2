"""Finds the installed version of a package, for a warning that must name it."""

from agent_spend._base.forks import between_forks


@between_forks()
def installed_version(distribution: str) -> str | None:
    from importlib.metadata import PackageNotFoundError, version

    try:
        return version(distribution)
    except PackageNotFoundError:
        return None
