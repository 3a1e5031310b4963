package translate

import (
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"strconv"
	"strings"

	corev1 "k8s.io/api/core/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/utils/ptr"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

type environment map[string]string

// environment lays env over envFrom over the service links.
func (t *translator) environment(container *corev1.Container) (environment, error) {
	services, err := t.sources.Services(ptr.Deref(t.pod.Spec.EnableServiceLinks, corev1.DefaultEnableServiceLinks))
	if err != nil {
		return nil, err
	}
	env := environment{}
	for _, service := range services {
		for name, value := range ServiceLinks(service) {
			t.set(env, name, value)
		}
	}
	for _, from := range container.EnvFrom {
		if err := t.addAll(env, from); err != nil {
			return nil, err
		}
	}
	for _, variable := range container.Env {
		value, found, err := t.value(container, variable, env)
		if err != nil {
			return nil, err
		}
		if found {
			t.set(env, variable.Name, value)
		}
	}
	return env, nil
}

func (t *translator) set(env environment, name, value string) {
	if t.budget.afford(entryBytes + len(name) + len(value)) {
		env[name] = value
	}
}

func (t *translator) addAll(env environment, from corev1.EnvFromSource) error {
	switch {
	case t.budget.exhausted():
	case from.ConfigMapRef != nil:
		configMap, err := t.configMap(from.ConfigMapRef.Name, from.ConfigMapRef.Optional)
		if err != nil {
			return err
		}
		for key, value := range configMap.Data {
			t.set(env, from.Prefix+key, value)
		}
	case from.SecretRef != nil:
		secret, err := t.secret(from.SecretRef.Name, from.SecretRef.Optional)
		if err != nil {
			return err
		}
		for key, value := range secret.Data {
			t.set(env, from.Prefix+key, string(value))
		}
	}
	return nil
}

func (t *translator) value(container *corev1.Container, variable corev1.EnvVar, env environment) (value string, found bool, err error) {
	switch from := variable.ValueFrom; {
	case from == nil:
		return t.expand(variable.Value, env), true, nil
	case from.FieldRef != nil:
		value, err = t.field(from.FieldRef.FieldPath)
		return value, true, err
	case from.ResourceFieldRef != nil:
		value, err = t.resourceField(container, from.ResourceFieldRef)
		return value, true, err
	case from.ConfigMapKeyRef != nil:
		ref := from.ConfigMapKeyRef
		configMap, err := t.configMap(ref.Name, ref.Optional)
		if err != nil {
			return "", false, err
		}
		value, found = configMap.Data[ref.Key]
		return value, found, t.requireKey(found, ref.Optional, ref.Key, "ConfigMap", ref.Name)
	case from.SecretKeyRef != nil:
		ref := from.SecretKeyRef
		secret, err := t.secret(ref.Name, ref.Optional)
		if err != nil {
			return "", false, err
		}
		data, found := secret.Data[ref.Key]
		return string(data), found, t.requireKey(found, ref.Optional, ref.Key, "Secret", ref.Name)
	}
	return "", false, errors.New("the pool does not know the source of variable " + variable.Name)
}

func (t *translator) requireKey(found bool, optional *bool, key, kind, name string) error {
	if found || ptr.Deref(optional, false) {
		return nil
	}
	return fmt.Errorf("couldn't find key %s in %s %s/%s", key, kind, t.pod.Namespace, name)
}

func (t *translator) configMap(name string, optional *bool) (*corev1.ConfigMap, error) {
	return emptyIfOptional(t.sources.ConfigMap, name, optional)
}

func (t *translator) secret(name string, optional *bool) (*corev1.Secret, error) {
	return emptyIfOptional(t.sources.Secret, name, optional)
}

func emptyIfOptional[T any](get func(string) (*T, error), name string, optional *bool) (*T, error) {
	object, err := get(name)
	if apierrors.IsNotFound(err) && ptr.Deref(optional, false) {
		return new(T), nil
	}
	return object, err
}

func (t *translator) expand(text string, env environment) string {
	return expand(text, func(name string) (string, bool) {
		value, known := env[name]
		return value, known && t.budget.afford(len(value))
	})
}

func (t *translator) expandAll(words []string, env environment) []string {
	var out []string
	for _, word := range words {
		out = append(out, t.expand(word, env))
	}
	return out
}

func (e environment) list() []*podv1.EnvVar {
	var out []*podv1.EnvVar
	for _, name := range slices.Sorted(maps.Keys(e)) {
		out = append(out, &podv1.EnvVar{Name: name, Value: []byte(e[name])})
	}
	return out
}

// expand replaces $(NAME) and turns $$ into $. An unknown name stays as it is written.
func expand(text string, lookup func(string) (string, bool)) string {
	var out strings.Builder
	// Searching again for a ")" that is not there would take quadratic time.
	closable := true
	for {
		before, rest, found := strings.Cut(text, "$")
		out.WriteString(before)
		if !found {
			return out.String()
		}
		if inside, ok := strings.CutPrefix(rest, "("); ok && closable {
			name, after, closed := strings.Cut(inside, ")")
			if closable = closed; closed {
				value, known := lookup(name)
				if !known {
					value = "$(" + name + ")"
				}
				out.WriteString(value)
				text = after
				continue
			}
		}
		out.WriteByte('$')
		text = strings.TrimPrefix(rest, "$")
	}
}

// ServiceLinks returns the variables that tell a container of a Service.
func ServiceLinks(service *corev1.Service) map[string]string {
	address := service.Spec.ClusterIP
	if address == "" || address == corev1.ClusterIPNone || len(service.Spec.Ports) == 0 {
		return nil
	}
	prefix := variableName(service.Name)
	links := map[string]string{prefix + "_SERVICE_HOST": address}
	for i, port := range service.Spec.Ports {
		number := strconv.Itoa(int(port.Port))
		protocol := "tcp"
		if port.Protocol != "" {
			protocol = strings.ToLower(string(port.Protocol))
		}
		url := protocol + "://" + net.JoinHostPort(address, number)
		if i == 0 {
			links[prefix+"_SERVICE_PORT"] = number
			links[prefix+"_PORT"] = url
		}
		if port.Name != "" {
			links[prefix+"_SERVICE_PORT_"+variableName(port.Name)] = number
		}
		link := prefix + "_PORT_" + number + "_" + strings.ToUpper(protocol)
		links[link] = url
		links[link+"_PROTO"] = protocol
		links[link+"_PORT"] = number
		links[link+"_ADDR"] = address
	}
	return links
}

func variableName(name string) string { return strings.ToUpper(strings.ReplaceAll(name, "-", "_")) }
