"""The folders that hold gpuclaim's state."""

HOOKS_FOLDER = "/run/gpuclaim"
"""Jobs' claims. Users can read it, but neither write nor lock it."""
USERS_FOLDER = "/tmp/gpuclaim"
"""Users' own claims, and their queue. Hooks never open it."""
LASTING_FOLDER = "/var/lib/gpuclaim"
"""What has to outlast a reboot."""
