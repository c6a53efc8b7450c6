# Sourced by the benchmarks that run a rank in each of several network namespaces.

# start_nodes COUNT [RATE [smooth]] fills `nodes` with the words that run a command on each. They end with this shell.
start_nodes() {
    coproc scripts/nodes "$@"
    mapfile -t -n "$1" nodes <&"${COPROC[0]}"
    ((${#nodes[@]} == $1))
}

# on_nodes COUNT COMMAND... runs it on the first nodes, `per_node` times on each. The ranks join as under torchrun.
on_nodes() (
    export TORCHELASTIC_RUN_ID=shaped MASTER_PORT=29500 LOCAL_WORLD_SIZE=${per_node:=1} LOCAL_RANK=0
    export WORLD_SIZE=$(($1 * per_node))
    export ROUNDEL_ROOT=${root:-10.77.0.2} ROUNDEL_SECRET=$RANDOM$RANDOM$RANDOM ROUNDEL_IB_DISABLE=1
    for ((index = 1; index < WORLD_SIZE; index++)); do
        RANK=$index LOCAL_RANK=$((index % per_node)) ${nodes[index / per_node]} "${@:2}" & done
    RANK=0 ${nodes[0]} "${@:2}"
    wait
)

# delay_nodes MICROSECONDS PROGRAM holds every IPv4 packet between two nodes for that long, until this shell ends.
delay_nodes() {
    local router="nsenter --target $COPROC_PID ${nodes[0]#nsenter --target * }"
    $router ip -batch - <<EOF
tuntap add delay mode tun
link set delay txqueuelen 10000 up
route add default dev delay table 77
rule add iif delay lookup main priority 1
rule add iif lo lookup main priority 2
rule add lookup 77 priority 3
EOF
    $router sh -c 'echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter >/dev/null'
    $router setpriv --pdeathsig TERM "$2" delay "$1" &
    disown
}
