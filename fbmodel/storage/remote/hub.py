"""hf:// URLs, as HTTP requests for one commit of a repository, or offline as paths in the hub's own cache."""

import os
from types import ModuleType
from typing import Any

from fbmodel.errors import SerializationError, require
from fbmodel.storage.remote.filesystems import resolve, scheme_of
from fbmodel.storage.remote.http import HttpTransport
from fbmodel.storage.remote.transport import a_folder, translated_errors
from fbmodel.storage.urls import without_credentials


def commit_of(url: str) -> str | None:
    """What the URL's revision is now. None for anything but a repository of the hub."""
    if scheme_of(url) != "hf" or (place := _place(url)).is_bucket:
        return None
    filesystem, hub = resolve(url)[0], _hub()
    api = hub.HfApi(endpoint=filesystem.endpoint, token=filesystem.token)
    try:
        return str(api.repo_info(place.id, repo_type=place.type, revision=place.revision).sha)
    except hub.errors.GatedRepoError as error:
        raise SerializationError(f"{without_credentials(url)}: {error.server_message or error}") from None
    except (hub.errors.RepositoryNotFoundError, hub.errors.RevisionNotFoundError) as error:
        raise FileNotFoundError(url) from error


def at_commit(url: str, commit: str | None) -> str:
    if commit is None:
        return url
    place = _place(url)
    return (
        f"hf://{'' if place.type == 'model' else place.type + 's/'}{place.id}@{commit}/{place.path_in_repo}"
    )


def hub_transport(url: str, commit: str | None) -> HttpTransport:
    (filesystem, path), place, hub = resolve(at_commit(url, commit)), _place(url), _hub()
    if not place.path_in_repo or url.endswith("/"):
        raise a_folder(url)
    if commit is None:  # A bucket has none.
        address = filesystem.url(path)
    else:
        options = {"repo_type": place.type, "revision": commit, "endpoint": filesystem.endpoint}
        address = hub.hf_hub_url(place.id, place.path_in_repo, **options)
    try:
        transport = HttpTransport(
            without_credentials(url), address, hub.utils.build_hf_headers(token=filesystem.token)
        )
    except FileNotFoundError:
        if filesystem.isdir(path):
            raise a_folder(url) from None
        raise
    # A commit never changes, so ranges are safe even through a mirror that drops the ETag.
    transport.version = transport.version or commit or ""
    return transport


def offline_path(url: str) -> str | None:
    """Where the hub's cache has the file or folder, if its client has been told to stay offline."""
    if scheme_of(url) != "hf" or not (hub := _hub()).is_offline_mode():
        return None
    with translated_errors(url, "read"):
        place = _place(url)
        wanted = {"repo_type": place.type, "revision": place.revision}
        file = place.path_in_repo and hub.try_to_load_from_cache(place.id, place.path_in_repo, **wanted)
        if isinstance(file, str) and file:
            return file
        try:
            snapshot = hub.snapshot_download(place.id, allow_patterns=[], local_files_only=True, **wanted)
            if os.path.isdir(folder := os.path.join(snapshot, place.path_in_repo)):
                return str(folder)
        except hub.errors.LocalEntryNotFoundError:
            pass
    raise SerializationError(
        f"{without_credentials(url)}: is not in the hub's cache, and HF_HUB_OFFLINE is set; download it first"
    )


def _hub() -> ModuleType:
    for part in ("errors", "utils"):
        require(f"huggingface_hub.{part}", "hub")
    return require("huggingface_hub", "hub")


def _place(url: str) -> Any:
    return _hub().utils.parse_hf_uri(f"hf://{url.partition('://')[2].rstrip('/')}")
