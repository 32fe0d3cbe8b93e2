"""Finds out whether a path is on a network file system, where SQLite's locks do not work."""

import re
from pathlib import Path

import psutil

_OVER_A_NETWORK = re.compile(
    r"nfs\d?|cifs|smb\w*|afs|afpfs|webdav|ceph|lustre|gpfs|beegfs"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|juicefs|gcsfuse|s3fs|rclone|blobfuse2?)"
)


def network_file_system(path: Path) -> str | None:
    """Returns the kind of network file system that has the path, or None."""
    path = path.resolve()
    if path.drive.startswith("\\\\"):  # on Windows, a mapped drive resolves to its share
        return "a Windows share"
    try:
        # Of two mounts at one folder, the later hides the earlier.
        kinds = {Path(it.mountpoint): it.fstype for it in psutil.disk_partitions(all=True)}
    except OSError:
        return None
    kind = next((kinds[folder] for folder in path.parents if folder in kinds), "")
    return kind if _OVER_A_NETWORK.fullmatch(kind) else None
