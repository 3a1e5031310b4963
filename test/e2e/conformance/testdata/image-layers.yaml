# An index of two platforms, with gzip and zstd layers, gives the files that its layers describe.
apiVersion: v1
kind: Pod
metadata:
  name: image-layers
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
      {.status.containerStatuses[0].imageID}~^registry.test/conformance/layers@sha256:
    expect/log: |
      ./linked 644 0:0 2 regular file
      ./opaque/new 644 0:0 1 regular file
      ./original 644 0:0 2 regular file
      ./pipe 600 0:0 1 fifo
      ./replaced 777 0:0 1 symbolic link
      ./setuid 4750 70000:8 1 regular file
      bin dev etc layers proc root sys tmp var
    expect/events: Pulling Pulled
spec:
  restartPolicy: Never
  containers:
  - name: main
    image: registry.test/conformance/layers
    command:
    - sh
    - -c
    - |
      cd /layers; find . ! -type d | sort | xargs stat -c '%n %a %u:%g %h %F'
      ls / | xargs
