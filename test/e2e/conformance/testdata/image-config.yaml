# The image's entrypoint, command, user, groups, environment, directory and volumes apply until the pod overrides them.
apiVersion: v1
kind: Pod
metadata:
  name: image-config
  annotations:
    expect/status: |
      {.status.phase}=Succeeded
    expect/log: |
      entrypoint: image arguments
      uid=1234(app) gid=2345(app) groups=2345(app),3456(staff)
      /srv /home/app image kept
    expect/log.arguments: |
      entrypoint: pod arguments
      uid=1234(app) gid=2345(app) groups=2345(app),3456(staff)
      /made/on/demand /home/app pod kept
    expect/log.command: |
      uid=4321 gid=0(root) groups=0(root)
      /
      seeded
      written
spec:
  restartPolicy: Never
  containers:
  - {name: main, image: registry.test/conformance/configured:1}
  - name: arguments
    image: registry.test/conformance/configured:1
    args: [pod, arguments]
    workingDir: /made/on/demand
    env: [{name: ORIGIN, value: pod}]
  - name: command
    image: registry.test/conformance/configured:1
    command: [sh, -c, id; echo $HOME; echo written >> /data/seed; cat /data/seed]
    securityContext: {runAsUser: 4321, readOnlyRootFilesystem: true}
