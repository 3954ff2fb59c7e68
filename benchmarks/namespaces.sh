#!/usr/bin/env bash
# Train on nodes that share neither a network stack nor /dev/shm, and cut one node's link midway.
# The env's module is only in the driver's folder.
# With the argument `kill`, kill that node's processes instead.
# Needs root and iproute2. It runs in namespaces of its own, which have no route out and end with it.
set -euo pipefail
cd "$(dirname "$0")/.."
if [[ $$ != 1 ]]; then
  folder=$(mktemp -d)
  trap 'rm -rf "$folder"' EXIT
  HOME=$folder unshare --net --pid --mount-proc --kill-child bash benchmarks/namespaces.sh "$@"
  exit
fi

export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$RANDOM$RANDOM$RANDOM RAY_TMPDIR=$HOME
unset RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER
echo 'provider: {type: local}' >~/ray_bootstrap_config.yaml # Or the head asks cloud metadata addresses.
store=(--object-store-memory 300000000)
mount -t tmpfs tmpfs /run
ip link set lo up
ip link add switch type bridge
ip address add 10.77.0.1/24 dev switch
ip link set switch up

wait_for() { # TEXT FILE
  timeout 120 bash -c 'until grep -qs "$0" "$1"; do sleep 0.5; done' "$@" || { cat ~/*.log; exit 1; }
}

mkdir ~/code
cat >~/code/own_env.py <<'PYTHON'
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv


class Pole(CartPoleEnv):
    pass


gymnasium.register("Pole-v0", "own_env:Pole", max_episode_steps=500)
PYTHON

workers/start.sh head 10.77.0.1 --num-cpus 0 --include-dashboard false "${store[@]}" >~/head.log 2>&1 &
wait_for "Ray runtime started" ~/head.log
for n in 2 3; do
  ip netns add "node$n"
  ip link add "link$n" type veth peer name eth0 netns "node$n"
  ip link set "link$n" master switch up
  ip -n "node$n" address add "10.77.0.$n/24" dev eth0
  ip -n "node$n" link set eth0 up
  ip -n "node$n" link set lo up
  ip netns exec "node$n" bash -c 'for own in /dev/shm ~/ray ~/code; do mount -t tmpfs tmpfs "$own"; done; exec "$@"' - \
    workers/start.sh join 10.77.0.1 --node-ip-address "10.77.0.$n" --num-cpus 1 "${store[@]}" >~/"$n.log" 2>&1 &
done
wait_for "Ray runtime started" ~/2.log
wait_for "Ray runtime started" ~/3.log

cd ~/code
vecrt train own_env:Pole-v0 --steps 80000 --ray 10.77.0.1:6379 --working-dir . --num-actors 2 --out ~/run \
  >~/train.log 2>&1 &
trainer=$!
wait_for format_version ~/run/run.json
sleep 6
if [[ ${1:-} == kill ]]; then
  ip netns pids node3 | xargs kill -KILL
else
  ip link set link3 down
fi
taken=$SECONDS
wait_for "was lost" ~/train.log
echo "The run went on $((SECONDS - taken)) s after 10.77.0.3 was taken away. The target is 15 s."
wait "$trainer" || { cat ~/train.log; exit 1; }
grep "was lost" ~/train.log
vecrt evaluate ~/run
