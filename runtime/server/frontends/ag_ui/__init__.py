"""AG-UI 1.0, which `HttpAgent` and CopilotKit speak."""
