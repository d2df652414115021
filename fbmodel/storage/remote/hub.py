"""hf:// URLs, as HTTP requests for one commit of a repository."""

from fbmodel.errors import require
from fbmodel.storage.remote.filesystems import a_folder, resolve
from fbmodel.storage.remote.http import HttpTransport


def hub_transport(url: str) -> HttpTransport:
    filesystem, path = resolve(url)
    hub = require("huggingface_hub", "remote")
    if filesystem.isdir(path):
        raise a_folder(url)
    headers = hub.utils.build_hf_headers(token=filesystem.token)
    place = filesystem.resolve_path(path)
    if not hasattr(place, "repo_id"):  # A bucket has no commits.
        return HttpTransport(url, filesystem.url(path), headers)
    api = hub.HfApi(endpoint=filesystem.endpoint, token=filesystem.token)
    commit = api.repo_info(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
    pinned = hub.hf_hub_url(
        place.repo_id, place.path_in_repo, repo_type=place.repo_type, revision=commit, endpoint=api.endpoint
    )
    transport = HttpTransport(url, pinned, headers)
    # A commit never changes, so ranges are safe even through a mirror that drops the ETag.
    transport.version = transport.version or commit or ""
    return transport
