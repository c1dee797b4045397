"""Every message that passes between forgelaunch's processes, and the channels that carry them."""
