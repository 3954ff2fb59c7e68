#!/usr/bin/env bash
# Run one Ray node in the foreground. Ctrl-C or SIGTERM ends that node's processes, and no others.
set -euo pipefail

fail() {
  printf '%s\n' "$@" >&2
  exit 2
}

case "${1-}:${2-}" in
  head:?*) role=(--head --node-ip-address "$2" --port 6379 --dashboard-host 127.0.0.1) ;;
  join:?*:?*) role=(--address "$2") ;;
  join:?*) role=(--address "$2:6379") ;;
  *) fail "usage: start.sh head OWN_ADDRESS [OPTION...]" \
          "       start.sh join HEAD_ADDRESS[:PORT] [OPTION...]" \
          "Options go to \`ray start\`, such as --num-cpus 8." ;;
esac
shift 2

export RAY_AUTH_MODE="${RAY_AUTH_MODE:-token}"
if [[ $RAY_AUTH_MODE == token && -z ${RAY_AUTH_TOKEN-} && ! -s ${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token} ]]; then
  fail "There is no token, and without one whoever reaches a node can run code on it." \
       "Run \`RAY_AUTH_MODE=token ray get-auth-token --generate\` once, and copy ~/.ray/auth_token to every node."
fi

# A head reports even that reports are off, unless it has nowhere to send that.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=nowhere
exec ray start --block "${role[@]}" "$@"
