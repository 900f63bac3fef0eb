#!/bin/bash
#SBATCH --nodes=2
set -eu
N=${GPUS:-8}; name="a/b-${N}.c"; extra=(x=1 "y=$((N * 2 % 3))")
extra+=(z=${name##*b} w=${name//a/b} v=${name:1:2} n=${#extra[@]})
export SEEN=$(echo {1..3} | tr ' ' ,) T=$(date) B=$(basename "$name")
python3 -m a.main "${extra[@]}" +k.l='[1,"b"]' ~d ++m='{a:1}' r='${k.l}' "$@"
a.b=2
