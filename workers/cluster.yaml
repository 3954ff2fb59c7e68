# For `ray up workers/cluster.yaml`, run in a clone, on machines that you reach by SSH.
# Replace the addresses, the user and the key.
cluster_name: vecrt

provider:
  type: local
  head_ip: 192.0.2.1
  worker_ips: [192.0.2.2, 192.0.2.3]

auth:
  ssh_user: ubuntu
  # Ray copies this key to the head, which needs it to reach the workers. So make one for this cluster alone.
  ssh_private_key: ~/.ssh/vecrt_cluster

file_mounts:
  ~/vecrt: .
  ~/.ray/auth_token: ~/.ray/auth_token
rsync_exclude: [".git", ".venv", "runs"]

setup_commands:
  - python3 -m venv ~/vecrt-env && ~/vecrt-env/bin/pip install "$HOME/vecrt[ray,torch]"
  # Ray's launcher calls `ray` in a login shell.
  - >-
    grep -q vecrt-env ~/.bashrc ||
    echo 'export PATH=~/vecrt-env/bin:$PATH RAY_AUTH_MODE=token' >> ~/.bashrc

# Ray's defaults first stop every Ray process on a machine, also those of other clusters. These do not, so
# update a cluster that is running with `ray up --no-restart`.
head_start_ray_commands:
  - >-
    RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=nowhere
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
