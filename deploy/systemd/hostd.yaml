# Settings of hostd, spelled like its flags: see `hostd --help`.
# Apply a change with `systemctl restart vmpool-hostd`, which stops no VM.

# Without working KVM this host runs no VM. Emulation is slow and is no security boundary.
allow-emulation: false

# What VMs may use. The default is the whole machine, less a reserve.
#cpu: 8
#memory: 32Gi
#disk: 200Gi
