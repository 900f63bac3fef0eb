#!/bin/bash
f() { local a=$1; shift; [[ $a =~ ^[0-9]+$ ]] && return 1; printf '%s-%d' "$a" 3; }
while [ $# -gt 0 ]; do case $1 in --n) n=$2; shift 2;; *) break;; esac; done
for i in $(seq 1 2); do if f x; then declare -A m; m[$i]=1; else continue; fi; done
IFS=, read -ra v <<< "a,b"; eval "q=${v[1]}"
cat > c.yaml <<EOF
k: $q
EOF
torchrun --nproc_per_node 2 t.py --config c.yaml --on --list 1 2 --x=$n || swift rlhf --a b
--n 4
