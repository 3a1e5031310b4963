package podspec

import (
	"reflect"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

type support string

const (
	works   support = "works"
	differs support = "differs"
	refused support = "refused"
)

// rule classifies some fields of one API type.
type rule struct {
	// fields are JSON names.
	fields  []string
	support support
	// note says how the fields differ, or why they are refused.
	note string
	// whole means that the rule also covers everything inside the fields.
	whole bool
	// refuses says why one value of an otherwise accepted field is refused, or returns "".
	refuses func(reflect.Value) string
}

// class holds the rules for every field of one API type.
type class struct {
	of    reflect.Type
	rules []rule
}

func classOf[T any](rules ...rule) class { return class{reflect.TypeFor[T](), rules} }

func work(fields string) rule { return rule{fields: strings.Fields(fields), support: works} }

func differ(fields, how string) rule {
	return rule{fields: strings.Fields(fields), support: differs, note: how}
}

func refuse(fields, why string) rule {
	return rule{fields: strings.Fields(fields), support: refused, note: why}
}

func (r rule) wholly() rule {
	r.whole = true
	return r
}

// refuseIf classifies a field of type T of which only some values are refused.
func refuseIf[T any](field, how string, why func(T) string) rule {
	r := differ(field, how).wholly()
	r.refuses = func(value reflect.Value) string { return why(value.Interface().(T)) }
	return r
}

func because(condition bool, why string) string {
	if condition {
		return why
	}
	return ""
}

const (
	noHostAccess = "a VM shares nothing with its host"
	noDevices    = "a VM gets no devices from its host"
	noFileOwners = "files belong to root and the pod's fsGroup"
)

var (
	seLinux  = differ("seLinuxOptions", "No effect, as on a node without SELinux.").wholly()
	windows  = differ("windowsOptions", "No effect, as on any Linux node.").wholly()
	appArmor = refuseIf("appArmorProfile", "Only `Unconfined` is accepted, as on a node without AppArmor.",
		func(profile *corev1.AppArmorProfile) string {
			return because(profile.Type != corev1.AppArmorProfileTypeUnconfined, "guests do not enforce AppArmor")
		})
	seccomp = refuseIf("seccompProfile", "`Localhost` is refused.",
		func(profile *corev1.SeccompProfile) string {
			return because(profile.Type == corev1.SeccompProfileTypeLocalhost, "a VM cannot read profiles from its host")
		})
)

// classes is the one classification of pod fields. It drives Check and the table in docs/pods.md.
var classes = []class{
	classOf[corev1.PodSpec](
		work(`containers initContainers ephemeralContainers volumes restartPolicy terminationGracePeriodSeconds
			activeDeadlineSeconds serviceAccountName serviceAccount automountServiceAccountToken nodeName
			shareProcessNamespace securityContext hostname subdomain setHostnameAsFQDN hostnameOverride
			enableServiceLinks schedulerName dnsPolicy`),
		work("imagePullSecrets hostAliases dnsConfig readinessGates tolerations schedulingGates schedulingGroup evictionResponders").wholly(),
		differ("nodeSelector", "It sees the pool's Node. Choose hosts with `vmpool.io/host-selector`.").wholly(),
		differ("affinity topologySpreadConstraints",
			"Pod affinity, anti-affinity and spread [mean hosts](placement.md#affinity-and-spread). Node affinity sees the pool's Node.").wholly(),
		differ("priority priorityClassName preemptionPolicy",
			"Waiting pods start by priority. Only the scheduler preempts, and the room that it frees may be spread over several hosts."),
		differ("runtimeClassName", "A pod on the pool runs in a VM whichever class it names."),
		differ("overhead", "Counts for the scheduler only. The pool charges its own overhead to the host."),
		differ("resources", "Sizes the VM, and limits each container that has no limit of its own."),
		differ("hostUsers", "`false` makes no user namespace. No user in a VM is a user of the host."),
		refuseIf("os", "Only `linux` is accepted.", func(os *corev1.PodOS) string {
			return because(os.Name != corev1.Linux, "guests run Linux")
		}),
		refuse("hostNetwork hostPID hostIPC", noHostAccess),
		refuse("resourceClaims", noDevices),
	),
	classOf[corev1.PodSecurityContext](
		work("runAsUser runAsGroup runAsNonRoot supplementalGroups supplementalGroupsPolicy fsGroup fsGroupChangePolicy"),
		differ("sysctls", "Unsafe sysctls need no allow list, since the kernel is the pod's own.").wholly(),
		seccomp, appArmor, seLinux, windows,
		differ("seLinuxChangePolicy", seLinux.note),
	),
	classOf[corev1.Container](
		work(`name image imagePullPolicy command args workingDir ports env envFrom volumeMounts livenessProbe
			readinessProbe startupProbe lifecycle terminationMessagePath terminationMessagePolicy securityContext
			stdin stdinOnce tty`),
		differ("resources", "Also sizes the VM, so a container without a limit cannot grow past that size."),
		differ("resizePolicy", "A placed pod keeps its resources. A resize is reported as `Infeasible`.").wholly(),
		differ("restartPolicy", "Only `Always` on an init container, which makes a sidecar, is accepted."),
		refuse("restartPolicyRules", "containers restart by the pod's restartPolicy"),
		work("volumeDevices").wholly(),
	),
	classOf[corev1.EphemeralContainer](work("targetContainerName")),
	classOf[corev1.ContainerPort](
		work("name containerPort protocol"),
		refuse("hostPort hostIP", "a pod is reached at its own address or through a Service"),
	),
	classOf[corev1.ResourceRequirements](
		refuseIf("limits", onlyBasicResources, refuseExoticResources),
		refuseIf("requests", onlyBasicResources, refuseExoticResources),
		refuse("claims", noDevices),
	),
	classOf[corev1.EnvVar](work("name value valueFrom")),
	classOf[corev1.EnvVarSource](
		work("configMapKeyRef secretKeyRef").wholly(),
		differ("fieldRef", "`status.hostIP` is the address of the pod's host, not the Node's.").wholly(),
		differ("resourceFieldRef", "A limit that is not set reads as the VM's size, not the Node's.").wholly(),
		refuse("fileKeyRef", "the environment is resolved outside the VM"),
	),
	classOf[corev1.EnvFromSource](work("prefix configMapRef secretRef").wholly()),
	classOf[corev1.SecurityContext](
		work("runAsUser runAsGroup runAsNonRoot readOnlyRootFilesystem allowPrivilegeEscalation procMount"),
		work("capabilities").wholly(),
		differ("privileged", "Gives all of the pod's VM and nothing of the host."),
		seccomp, appArmor, seLinux, windows,
	),
	classOf[corev1.Lifecycle](work("postStart preStop stopSignal")),
	classOf[corev1.LifecycleHandler](work("exec tcpSocket sleep").wholly(), work("httpGet")),
	classOf[corev1.Probe](
		work("exec tcpSocket").wholly(),
		work(`httpGet grpc initialDelaySeconds timeoutSeconds periodSeconds successThreshold failureThreshold
			terminationGracePeriodSeconds`),
	),
	classOf[corev1.HTTPGetAction](
		work("path port scheme httpHeaders").wholly(),
		differ("host", "The request starts inside the VM, so `127.0.0.1` is the pod, not the host."),
		refuseIf("protocol", "`HTTP2` is refused.", func(protocol *corev1.HTTPProtocol) string {
			return because(*protocol != corev1.HTTPProtocolHTTP1, "probes and hooks speak HTTP/1.1")
		}),
	),
	classOf[corev1.GRPCAction](
		work("port service"),
		refuseIf("mode", "`TLS` is refused.", func(mode *corev1.GRPCProbeMode) string {
			return because(*mode != corev1.GRPCProbeModePlaintext, "gRPC probes are plain text")
		}),
	),
	classOf[corev1.VolumeMount](
		work("name mountPath readOnly recursiveReadOnly subPath subPathExpr"),
		differ("mountPropagation", "Mounts propagate between the pod's containers, never to or from the host."),
		refuse("bindMountOptions", "volumes are mounted with the default options"),
	),
	classOf[corev1.Volume](
		work("name emptyDir configMap secret downwardAPI projected"),
		refuse("hostPath", noHostAccess),
		differ("persistentVolumeClaim ephemeral", "Only claims of the pool's own [storage classes](volumes.md).").wholly(),
		refuse(`csi image awsElasticBlockStore azureDisk azureFile cephfs cinder fc
			flexVolume flocker gcePersistentDisk gitRepo glusterfs iscsi nfs photonPersistentDisk portworxVolume
			quobyte rbd scaleIO storageos vsphereVolume`, "the pool has no driver for this kind of volume"),
	),
	classOf[corev1.EmptyDirVolumeSource](
		refuseIf("medium", "`HugePages` is refused.", func(medium corev1.StorageMedium) string {
			return because(medium != corev1.StorageMediumMemory, "guests have no huge pages")
		}),
		work("sizeLimit").wholly(),
		refuse("mode", "an emptyDir has mode 0777"),
	),
	classOf[corev1.ConfigMapVolumeSource](work("name items defaultMode optional"), refuse("defaultUser", noFileOwners)),
	classOf[corev1.SecretVolumeSource](work("secretName items defaultMode optional"), refuse("defaultUser", noFileOwners)),
	classOf[corev1.DownwardAPIVolumeSource](work("items defaultMode"), refuse("defaultUser", noFileOwners)),
	classOf[corev1.ProjectedVolumeSource](work("sources defaultMode"), refuse("defaultUser", noFileOwners)),
	classOf[corev1.VolumeProjection](
		work("configMap secret downwardAPI serviceAccountToken"),
		refuse("clusterTrustBundle podCertificate", "the pool does not fetch certificates for pods"),
	),
	classOf[corev1.ConfigMapProjection](work("name items optional")),
	classOf[corev1.SecretProjection](work("name items optional")),
	classOf[corev1.DownwardAPIProjection](work("items")),
	classOf[corev1.ServiceAccountTokenProjection](work("audience expirationSeconds path"), refuse("user", noFileOwners)),
	classOf[corev1.KeyToPath](work("key path mode"), refuse("user", noFileOwners)),
	classOf[corev1.DownwardAPIVolumeFile](
		work("path fieldRef mode").wholly(),
		differ("resourceFieldRef", "As in `EnvVarSource`.").wholly(),
		refuse("user", noFileOwners),
	),
}

const onlyBasicResources = "Huge pages and extended resources, such as GPUs, are refused."

func refuseExoticResources(list corev1.ResourceList) string {
	var first corev1.ResourceName
	for name, amount := range list {
		basic := name == corev1.ResourceCPU || name == corev1.ResourceMemory || name == corev1.ResourceEphemeralStorage
		if !basic && !amount.IsZero() && (first == "" || name < first) {
			first = name
		}
	}
	return because(first != "", "a VM gets cpu, memory and ephemeral-storage, but no "+string(first))
}
