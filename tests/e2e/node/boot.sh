#!/usr/bin/env bash
# The first process of the node that node.sh makes. It starts Kubernetes, and then runs its arguments.
set -euo pipefail
(($$ == 1)) || {
  echo "Run node.sh, which gives this script its namespaces." >&2
  exit 2
}

address=10.200.0.1 pki=/etc/kubernetes/pki logs=$NODE_STATE/logs
export PATH=$NODE_PATH:$PATH:/usr/sbin KUBECONFIG=/etc/kubernetes/super-admin.conf
export KUBECACHEDIR=$NODE_STATE/kube HELM_CACHE_HOME=$NODE_STATE/helm

# The programs keep their usual paths, and what they write there stays in the node's folder.
private_files() {
  for name in usr etc; do
    mkdir -p "$NODE_STATE/$name" "$NODE_STATE/$name.work"
    mount -t overlay -o "lowerdir=/$name:$NODE_PACKAGES/$name,upperdir=$NODE_STATE/$name,workdir=$NODE_STATE/$name.work" node "/$name"
  done
  for name in run opt var/{lib,log,tmp,cache}; do
    mkdir -p "$NODE_STATE/$name"
    mount --bind "$NODE_STATE/$name" "/$name"
  done
  for name in /usr/sbin/ip{,6}tables{,-save,-restore}; do ln -sf xtables-nft-multi "$name"; done
  truncate --size=0 /etc/resolv.conf

  mount -t tmpfs node /sys/fs/cgroup
  while IFS=: read -r _ controllers _; do
    [[ -n $controllers ]] || continue
    mount --mkdir -t cgroup -o "${controllers/name=/none,name=}" node "/sys/fs/cgroup/${controllers#name=}"
  done </proc/self/cgroup
}

# The kubelet would change these for the whole machine. It may only read them, and reads what it wants.
protect_kernel() {
  for path in /proc/sys/{fs,kernel,vm} /sys/{kernel,module}; do mount --bind --read-only "$path" "$path"; done
  while read -r name wanted; do
    echo "$wanted" >"/run/${name##*/}"
    mount --bind --read-only "/run/${name##*/}" "/proc/sys/$name"
  done <<END
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
END
}

# A Service's address needs a default route, although this one leads nowhere.
network() {
  hostname node
  ip -batch - <<END
link set lo up
link add eth0 type veth peer name nowhere
link set eth0 up
link set nowhere up
address add $address/24 dev eth0
route add default dev eth0
END
}

save() {
  install -D -m 644 /dev/stdin "$1"
}

configure() {
  local release
  release=$(kubeadm version --output=short)
  kubeadm init phase certs all --apiserver-advertise-address=$address --kubernetes-version="${release%%-*}"
  kubeadm init phase kubeconfig super-admin --apiserver-advertise-address=$address --kubernetes-version="${release%%-*}"

  # Without CAP_SYS_RESOURCE, no process may lower its OOM score or raise its limit on files.
  save /etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
cni = { bin_dir = "/usr/lib/cni", conf_dir = "/etc/cni/net.d" }
disable_apparmor = true
restrict_oom_score_adj = true
sandbox_image = "localhost/pause:1"
END
  save /etc/cni/net.d/pods.conf <<END
{"name": "pods", "cniVersion": "1.0.0", "type": "ptp",
 "ipam": {"type": "host-local", "subnet": "10.244.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}
END
  save /etc/kubernetes/kubelet.yaml <<END
kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
authentication: { x509: { clientCAFile: $pki/ca.crt } }
clusterDNS: [$address]
clusterDomain: cluster.local
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
failSwapOn: false
maxOpenFiles: $(ulimit -Hn)
oomScoreAdj: 0
protectKernelDefaults: true
# However full the disk is, no pod or image may go. An image could not be pulled again.
evictionHard: { memory.available: 100Mi }
imageGCHighThresholdPercent: 100
END
  save /etc/kubernetes/admission.yaml <<END
kind: AdmissionConfiguration
apiVersion: apiserver.config.k8s.io/v1
plugins:
  - name: PodSecurity
    configuration:
      kind: PodSecurityConfiguration
      apiVersion: pod-security.admission.config.k8s.io/v1
      defaults: { enforce: restricted }
END
  save /etc/kubernetes/Corefile <<END
cluster.local {
  bind $address
  kubernetes {
    kubeconfig $KUBECONFIG kubernetes-super-admin@kubernetes
  }
}
END
}

daemon() {
  "$@" &>"$logs/$1" &
}

await() {
  for _ in {1..120}; do
    "$@" && return
    sleep 1
  done
  return 1
}

kubernetes() {
  daemon containerd
  daemon etcd --data-dir=/var/lib/etcd
  daemon kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$address \
    --service-cluster-ip-range=10.96.0.0/16 --admission-control-config-file=/etc/kubernetes/admission.yaml \
    --tls-{cert-file=$pki/apiserver.crt,private-key-file=$pki/apiserver.key} \
    --client-ca-file=$pki/ca.crt --authorization-mode=RBAC --kubelet-preferred-address-types=InternalIP \
    --kubelet-client-{certificate=$pki/apiserver-kubelet-client.crt,key=$pki/apiserver-kubelet-client.key} \
    --service-account-{issuer=https://kubernetes.default.svc,key-file=$pki/sa.pub,signing-key-file=$pki/sa.key}
  await kubectl get --raw=/readyz
  kubectl create clusterrolebinding exec --user=kube-apiserver-kubelet-client --clusterrole=system:kubelet-api-admin

  daemon kube-controller-manager --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0 --root-ca-file=$pki/ca.crt
  daemon kube-scheduler --kubeconfig="$KUBECONFIG" --leader-elect=false --secure-port=0
  daemon kubelet --kubeconfig="$KUBECONFIG" --config=/etc/kubernetes/kubelet.yaml --node-ip=$address
  # It would otherwise resize the machine's table of connections.
  daemon kube-proxy --kubeconfig="$KUBECONFIG" --oom-score-adj=0 --conntrack-max-per-core=0
  daemon coredns -conf /etc/kubernetes/Corefile
  await kubectl wait node/node --for=condition=Ready
}

mkdir "$logs"
trap 'tail --lines=15 "$logs"/* >&4' EXIT
exec 3>&1 4>&2 &>"$logs/boot"
private_files
protect_kernel
# `unshare` has cut these mounts off from the machine's, so they are shared only within the node.
mount --make-rshared /
network
configure
kubernetes
trap - EXIT
"$@" >&3 2>&4
