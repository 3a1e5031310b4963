package translate

import (
	"fmt"
	"math"
	"strconv"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/util/intstr"
	"k8s.io/utils/ptr"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

func (t *translator) probe(container *corev1.Container, in *corev1.Probe) *podv1.Probe {
	if in == nil {
		return nil
	}
	out := &podv1.Probe{
		Action:           t.probeAction(container, in),
		InitialDelay:     seconds(in.InitialDelaySeconds),
		Timeout:          seconds(in.TimeoutSeconds),
		Period:           seconds(in.PeriodSeconds),
		SuccessThreshold: uint32(in.SuccessThreshold),
		FailureThreshold: uint32(in.FailureThreshold),
	}
	if in.TerminationGracePeriodSeconds != nil {
		out.GracePeriod = seconds(*in.TerminationGracePeriodSeconds)
	}
	return out
}

func (t *translator) probeAction(container *corev1.Container, in *corev1.Probe) *podv1.Action {
	switch {
	case in.Exec != nil:
		// The kubelet expands a probe's command from the literal values in env alone.
		literal := environment{}
		for _, variable := range container.Env {
			literal[variable.Name] = variable.Value
		}
		return execAction(t.expandAll(in.Exec.Command, literal))
	case in.HTTPGet != nil:
		return httpAction(container, in.HTTPGet)
	case in.TCPSocket != nil:
		port, err := portNumber(container, in.TCPSocket.Port)
		if err != nil {
			return invalidAction(err.Error())
		}
		return &podv1.Action{Kind: &podv1.Action_Tcp{Tcp: &podv1.Action_TCP{Host: in.TCPSocket.Host, Port: port}}}
	case in.GRPC != nil:
		grpc := &podv1.Action_GRPC{Port: uint32(in.GRPC.Port), Service: ptr.Deref(in.GRPC.Service, "")}
		return &podv1.Action{Kind: &podv1.Action_Grpc{Grpc: grpc}}
	}
	return invalidAction("the probe has no handler")
}

func hook(container *corev1.Container, in *corev1.LifecycleHandler) *podv1.Action {
	switch {
	case in == nil:
		return nil
	case in.Exec != nil:
		return execAction(in.Exec.Command)
	case in.HTTPGet != nil:
		return httpAction(container, in.HTTPGet)
	case in.Sleep != nil:
		return &podv1.Action{Kind: &podv1.Action_Sleep{Sleep: seconds(in.Sleep.Seconds)}}
	}
	return invalidAction("invalid handler: a hook needs exec, httpGet or sleep")
}

func execAction(command []string) *podv1.Action {
	return &podv1.Action{Kind: &podv1.Action_Exec_{Exec: &podv1.Action_Exec{Command: command}}}
}

func httpAction(container *corev1.Container, in *corev1.HTTPGetAction) *podv1.Action {
	port, err := portNumber(container, in.Port)
	if err != nil {
		return invalidAction(err.Error())
	}
	out := &podv1.Action_HTTP{Tls: in.Scheme == corev1.URISchemeHTTPS, Host: in.Host, Port: port, Path: in.Path}
	for _, header := range in.HTTPHeaders {
		out.Headers = append(out.Headers, &podv1.Action_Header{Name: header.Name, Value: header.Value})
	}
	return &podv1.Action{Kind: &podv1.Action_Http{Http: out}}
}

func invalidAction(why string) *podv1.Action {
	return &podv1.Action{Kind: &podv1.Action_Invalid{Invalid: why}}
}

func portNumber(container *corev1.Container, port intstr.IntOrString) (uint32, error) {
	for _, declared := range container.Ports {
		if port.Type == intstr.String && declared.Name == port.StrVal {
			return uint32(declared.ContainerPort), nil
		}
	}
	number, err := strconv.Atoi(port.String())
	if err != nil {
		return 0, fmt.Errorf("container %s has no port named %q", container.Name, port.StrVal)
	}
	if number < 1 || number > math.MaxUint16 {
		return 0, fmt.Errorf("invalid port number: %d", number)
	}
	return uint32(number), nil
}
