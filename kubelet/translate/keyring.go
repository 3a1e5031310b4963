package translate

import (
	"encoding/base64"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net"
	"path"
	"slices"
	"strings"
	"unicode/utf8"

	corev1 "k8s.io/api/core/v1"

	podv1 "github.com/vmpool/vmpool/api/pod/v1"
)

const (
	dockerHub      = "docker.io"
	dockerHubIndex = "index.docker.io"
)

// keyring holds credentials by the pattern, such as "*.example.com:5000/team", that they are for.
type keyring map[string][]*podv1.RegistryCredential

type dockerAuth struct {
	Username      string `json:"username"`
	Password      string `json:"password"`
	Auth          string `json:"auth"`
	IdentityToken string `json:"identitytoken"`
	RegistryToken string `json:"registrytoken"`
}

// keyring only warns of a Secret that it cannot use, since the pull may work without it.
func (t *translator) keyring() keyring {
	keys := keyring{}
	for _, ref := range t.pod.Spec.ImagePullSecrets {
		if ref.Name == "" {
			continue
		}
		secret, err := t.sources.Secret(ref.Name)
		if err == nil {
			err = keys.add(secret)
		}
		if err != nil {
			t.warn("FailedToRetrieveImagePullSecret", fmt.Sprintf("Pulling without the image pull secret %s: %v", ref.Name, err))
		}
	}
	return keys
}

// RegistryCredentials returns the credentials that an image pull secret has for a reference, those
// of the more specific pattern first.
func RegistryCredentials(secret *corev1.Secret, reference string) ([]*podv1.RegistryCredential, error) {
	keys := keyring{}
	if err := keys.add(secret); err != nil {
		return nil, err
	}
	return keys.lookup(reference), nil
}

func (k keyring) add(secret *corev1.Secret) error {
	var config struct {
		Auths map[string]dockerAuth `json:"auths"`
	}
	var err error
	switch secret.Type {
	case corev1.SecretTypeDockerConfigJson:
		err = json.Unmarshal(secret.Data[corev1.DockerConfigJsonKey], &config)
	case corev1.SecretTypeDockercfg:
		err = json.Unmarshal(secret.Data[corev1.DockerConfigKey], &config.Auths)
	default:
		return fmt.Errorf("its type is %s, not %s", secret.Type, corev1.SecretTypeDockerConfigJson)
	}
	if err != nil {
		// The decoder's own message may quote the Secret.
		return errors.New("it holds no valid Docker configuration")
	}
	for _, location := range slices.Sorted(maps.Keys(config.Auths)) {
		auth := config.Auths[location]
		if auth.Auth != "" {
			decoded, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(auth.Auth), "="))
			var found bool
			auth.Username, auth.Password, found = strings.Cut(string(decoded), ":")
			if err != nil || !found || !utf8.Valid(decoded) {
				return fmt.Errorf("the auth of %s is not user:password in base64", location)
			}
		}
		pattern := registryPattern(location)
		k[pattern] = append(k[pattern], &podv1.RegistryCredential{
			Username: auth.Username, Password: auth.Password, IdentityToken: auth.IdentityToken, RegistryToken: auth.RegistryToken,
		})
	}
	return nil
}

// registryPattern drops the scheme and the API version that `docker login` records.
func registryPattern(location string) string {
	location = strings.TrimPrefix(strings.TrimPrefix(location, "https://"), "http://")
	host, prefix, _ := strings.Cut(location, "/")
	if strings.HasPrefix(prefix, "v1/") || strings.HasPrefix(prefix, "v2/") {
		prefix = prefix[len("v1/"):]
	}
	if prefix == "" {
		return host
	}
	return host + "/" + prefix
}

// lookup returns the credentials for an image, those of the more specific pattern first.
func (k keyring) lookup(image string) []*podv1.RegistryCredential {
	host, repository := splitImage(image)
	var found []*podv1.RegistryCredential
	for _, pattern := range slices.Backward(slices.Sorted(maps.Keys(k))) {
		patternHost, prefix, _ := strings.Cut(pattern, "/")
		if hostMatches(patternHost, host) && strings.HasPrefix(repository, prefix) {
			found = append(found, k[pattern]...)
		}
	}
	if len(found) == 0 && host == dockerHub {
		return k[dockerHubIndex]
	}
	return found
}

func splitImage(image string) (host, repository string) {
	image, _, _ = strings.Cut(image, "@")
	if colon := strings.LastIndex(image, ":"); colon > strings.LastIndex(image, "/") {
		image = image[:colon]
	}
	host, repository, found := strings.Cut(image, "/")
	if !found || host != "localhost" && !strings.ContainsAny(host, ".:") {
		host, repository = dockerHub, image
	}
	if host == dockerHubIndex {
		host = dockerHub
	}
	if host == dockerHub && !strings.Contains(repository, "/") {
		repository = "library/" + repository
	}
	return host, repository
}

// hostMatches wants equal ports, and lets a wildcard stand for one label of the name.
func hostMatches(pattern, host string) bool {
	patternLabels, patternPort := splitHost(pattern)
	labels, port := splitHost(host)
	return patternPort == port && slices.EqualFunc(patternLabels, labels, func(glob, label string) bool {
		matched, err := path.Match(glob, label)
		return glob == label || err == nil && matched
	})
}

func splitHost(hostPort string) (labels []string, port string) {
	host, port, err := net.SplitHostPort(hostPort)
	if err != nil {
		host = hostPort
	}
	return strings.Split(host, "."), port
}
