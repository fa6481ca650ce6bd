"""Storage in Redis, through coredis and atomic scripts."""
