#!/bin/sh
# Serves a page from a sandbox, pauses it, and has the same server answer afterwards. With Berth's variables set:
#   sh examples/web-server.sh
set -eu

id=$(berth create)
trap 'berth rm "$id"' EXIT

echo 'Hello from a sandbox' | berth exec "$id" sh -c 'cat >index.html; python3 -m http.server 8000 >log 2>&1 &'
berth pause "$id"
berth resume "$id"

# Two headers name the port. A browser uses http://8000-ID.localhost:7480/ instead.
curl --silent --fail --retry 10 --retry-delay 1 -H "E2b-Sandbox-Id: $id" -H 'E2b-Sandbox-Port: 8000' "$E2B_API_URL"
