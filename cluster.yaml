# A CPU head with GPU workers that come and go with the trials, on AWS. See docs/clusters.md.
# Create the stack in deploy/aws.yaml under this cluster_name, fill in each YOUR-..., then: ray up cluster.yaml
cluster_name: tunesemble
auth_mode: token
max_workers: 8
upscaling_speed: 4.0
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false  # A stopped node's disk would still be billed.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # It runs the driver, but no trials.
    node_config:
      InstanceType: m6i.2xlarge
      # An Ubuntu image of this region with NVIDIA's driver, such as AWS's Deep Learning Base AMI.
      ImageId: &image YOUR-IMAGE-ID
      # The stack's output. Without one, Ray makes a group that opens SSH to everyone.
      SecurityGroupIds: &groups [YOUR-SECURITY-GROUP-ID]
      # Ray's own role would reach every bucket and machine, yet could not give the workers theirs.
      IamInstanceProfile: {Name: tunesemble-head}
      MetadataOptions: &metadata {HttpTokens: required}
      BlockDeviceMappings: &disks
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      SecurityGroupIds: *groups
      MetadataOptions: *metadata
      BlockDeviceMappings: *disks
      IamInstanceProfile: {Name: tunesemble-worker}
      # A trial on a reclaimed node goes on from its last checkpoint. Remove this for on-demand nodes.
      InstanceMarketOptions: {MarketType: spot}

# Only the dependencies are installed, at the versions that the tests run on. Each job brings the code.
file_mounts:
  ~/tunesemble-setup/.python-version: ./.python-version
  ~/tunesemble-setup/pyproject.toml: ./pyproject.toml
  ~/tunesemble-setup/constraints.txt: ./constraints.txt

initialization_commands: []
setup_commands:
  # A new Ubuntu machine updates itself, and holds the lock meanwhile.
  - sudo apt-get update; sudo apt-get -o DPkg::Lock::Timeout=600 install --yes python3-venv
  - test -x ~/uv/bin/uv || (python3 -m venv ~/uv && ~/uv/bin/pip install uv==0.14.0)
  - test -x ~/venv/bin/python || (cd ~/tunesemble-setup && ~/uv/bin/uv venv --python "$(cat .python-version)" ~/venv)
  - >-
    cd ~/tunesemble-setup && ~/uv/bin/uv pip install --compile-bytecode --python ~/venv/bin/python
    --requirement pyproject.toml --extra s3 --constraint constraints.txt ray==2.61.0 boto3
  - grep -q venv/bin/activate ~/.bashrc || echo '. ~/venv/bin/activate' >> ~/.bashrc
head_setup_commands: []
worker_setup_commands: []

# The dashboard stays on loopback; `ray dashboard cluster.yaml` forwards it through SSH.
# Without the empty URL, Ray would still report that its usage statistics are off.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_USAGE_STATS_REPORT_URL= ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
