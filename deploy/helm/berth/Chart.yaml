apiVersion: v2
name: berth
description: Self-hosted sandboxes for AI agents, with signed routing and E2B's protocol
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
