#!/bin/bash
# The first process of the node's own mount and process namespaces. All pods end when it does.
# Usage, in the folder with the settings: node.sh IMAGE_ARCHIVE...
set -euo pipefail

for folder in /run /var/lib /var/log; do mount -t tmpfs tmpfs $folder; done
mount --make-rshared /var/lib
# containerd then finds no registry, whatever a pod's image is.
[ ! -e /etc/resolv.conf ] || mount --bind resolv.conf /etc/resolv.conf

# A kubelet changes cgroups and sets sysctls for the whole host. It finds them read-only, and plain
# files with the values that it wants.
for folder in $(findmnt --list --noheadings --output TARGET --submounts /sys/fs/cgroup); do
    mount -o remount,bind,ro "$folder"
done
for folder in /proc/sys/{vm,kernel,fs}; do mount --bind -o ro $folder $folder; done
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    file=$(mktemp -p /run)
    echo "${setting#*=}" >"$file"
    mount --bind "$file" "/proc/sys/${setting%=*}"
done

containerd --config containerd.toml &>containerd.log &
kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port=0 &>scheduler.log &
# With no node lifecycle controller, Nodes that a test makes up stay Ready.
kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port=0 \
    --controllers='*,-node-lifecycle-controller' --root-ca-file ca.crt \
    --flex-volume-plugin-dir /run/flex &>controllers.log &
for archive; do ctr --namespace k8s.io images import "$archive"; rm "$archive"; done
# An image that was pulled from a registry is known by its digest too.
ctr --namespace k8s.io images list | while read -r name _ digest _; do
    [[ $name != localhost/* ]] || ctr --namespace k8s.io images tag "$name" "${name%:*}@$digest"
done
kubelet --config kubelet.json --kubeconfig kubeconfig --hostname-override "$NODE_NAME" \
    --node-ip "$NODE_IP" &>kubelet.log &
wait -n
