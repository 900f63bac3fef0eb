- id: shardlock
  name: shardlock
  description: Check that RL launches and job files will fit their GPUs
  entry: shardlock check --all
  language: system
  files: \.(sh|bash|slurm|sbatch|py|ipynb|ya?ml|json|toml)$
  require_serial: true
