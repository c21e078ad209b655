"""Downloading from the Hugging Face hub. A full cache needs no network."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import StartupError

_LISTING_TIMEOUT_S = 10


@dataclass
class HubRepo:
    name: str
    revision: str | None = None  # the commit, after the first fetch: all files are of one version
    cache: str | None = None
    _unreachable: bool = False

    def fetch(self, patterns: list[str]) -> Path:
        """The snapshot's folder, with every file that matches."""
        try:
            folder = self._cached(patterns) or self._snapshot(patterns, offline=False)
        except Exception as error:  # the hub client raises errors of several HTTP libraries
            raise StartupError(self._explain(error)) from None
        self.revision = folder.name
        return folder

    def _cached(self, patterns: list[str]) -> Path | None:
        from huggingface_hub import errors, get_cached_repo_tree, model_info

        try:
            folder = self._snapshot(patterns, offline=True)  # raises if a listed file is missing
        except (OSError, ValueError):
            return None
        self.revision = folder.name
        with suppress(errors.CachedRepoTreeNotFoundError):
            get_cached_repo_tree(self.name, revision=self.revision, cache_dir=self.cache)
            return folder
        # Another program has filled the cache file by file, so only the hub knows what it lacks.
        if not self._unreachable:
            with suppress(Exception):
                model_info(self.name, revision=self.revision, timeout=_LISTING_TIMEOUT_S)
                return None
        self._unreachable = True
        return folder

    def _snapshot(self, patterns: list[str], *, offline: bool) -> Path:
        from huggingface_hub import snapshot_download

        found = snapshot_download(
            self.name,
            revision=self.revision,
            cache_dir=self.cache,
            allow_patterns=patterns,
            local_files_only=offline,
        )
        return Path(str(found))

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        if any(isinstance(each, errors.GatedRepoError) for each in (error, error.__cause__)):
            return (
                f"{self.name} is gated: ask for access on its page on the hub, "
                "and set HF_TOKEN to a token of the account that has it"
            )
        reason = next((line for line in str(error).splitlines() if line), type(error).__name__)
        if isinstance(error, errors.RepositoryNotFoundError):
            reason = "it has no such model, or the model is private and needs HF_TOKEN"
        return f"{self.name} is not a folder, and the hub did not give it: {reason}"
