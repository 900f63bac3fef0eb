# Sourced by the steps that install something. It is kept between runs, outside the checkout.

SHARDLOCK_CI_CACHE=${SHARDLOCK_CI_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/shardlock-ci}
