// Package conformance runs one manifest on a stock kubelet and on a pool, checks each against the
// manifest's expectations, and compares the two.
//
// A case is a YAML file that ends in a pod. The pod's annotations say what must happen:
//
//	expect/steps         a list of Step, taken in order
//	expect/status        lines of JSONPATH=VALUE or JSONPATH~REGEXP that must then be true together
//	expect/log           the whole log of the container "main"; expect/log.NAME is another's
//	expect/previous-log  the log of the run of "main" before its last restart
//	expect/events        reasons of events that must be seen
//	expect/timing-dependent-events
//	                     reasons that two runs on the same kubelet may or may not show
//
// In logs, <namespace>, <uid>, <node>, <pod-ip> and <host-ip> stand for the pod's own values.
package conformance

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/client-go/util/jsonpath"
	"sigs.k8s.io/yaml"
)

const mainContainer = "main"

// Case is one manifest with its expectations.
type Case struct {
	Name string

	// companions are the objects that come before the pod, as YAML.
	companions      string
	pod             corev1.Pod
	steps           []Step
	status          conditions
	logs            map[logKey]string
	events          []string
	timingDependent []string
}

type logKey struct {
	Container string
	Previous  bool
}

// Step is one of Await, Event, Exec and Kubectl.
type Step struct {
	// Await waits for lines like those of expect/status. Both sides must pass through the same status there.
	Await conditions `json:"await"`
	// Event waits for an event with this reason.
	Event string `json:"event"`
	// Exec runs a script in Container, by default "main", until it succeeds.
	Exec      string `json:"exec"`
	Container string `json:"container"`
	// Kubectl runs kubectl in the pod's namespace.
	Kubectl []string `json:"kubectl"`
	// Output repeats Exec or Kubectl until it prints this.
	Output *string `json:"output"`
}

// Load reads the cases in a directory.
func Load(dir string) ([]*Case, error) {
	files, err := filepath.Glob(filepath.Join(dir, "*.yaml"))
	if err != nil || len(files) == 0 {
		return nil, errors.Join(fmt.Errorf("no cases in %s", dir), err)
	}
	var cases []*Case
	for _, file := range files {
		content, err := os.ReadFile(file)
		if err != nil {
			return nil, err
		}
		parsed, err := parseCase(string(content))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		cases = append(cases, parsed)
	}
	return cases, nil
}

func parseCase(text string) (*Case, error) {
	const separator = "\n---\n"
	documents := strings.Split(text, separator)
	c := &Case{companions: strings.Join(documents[:len(documents)-1], separator), logs: map[logKey]string{}}
	if err := yaml.UnmarshalStrict([]byte(documents[len(documents)-1]), &c.pod); err != nil {
		return nil, err
	}
	c.Name = c.pod.Name
	for key, value := range c.pod.Annotations {
		name, isExpectation := strings.CutPrefix(key, "expect/")
		if !isExpectation {
			continue
		}
		delete(c.pod.Annotations, key)
		var err error
		switch container, isLog := strings.CutPrefix(name, "log."); {
		case isLog:
			c.logs[logKey{Container: container}] = value
		case name == "log" || name == "previous-log":
			c.logs[logKey{mainContainer, name == "previous-log"}] = value
		case name == "status":
			c.status, err = parseConditions(value)
		case name == "steps":
			err = yaml.UnmarshalStrict([]byte(value), &c.steps)
		case name == "events":
			c.events = strings.Fields(value)
		case name == "timing-dependent-events":
			c.timingDependent = strings.Fields(value)
		default:
			err = errors.New("unknown expectation")
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", key, err)
		}
	}
	if len(c.status) == 0 {
		return nil, errors.New("the pod lacks the annotation expect/status")
	}
	return c, nil
}

// conditions are statements about a pod that must be true together.
type conditions []condition

type condition struct {
	path string
	want *regexp.Regexp
}

var conditionLine = regexp.MustCompile(`^(\{.*?\})([=~])(.*)$`)

func parseConditions(text string) (parsed conditions, err error) {
	for line := range strings.SplitSeq(strings.TrimSuffix(text, "\n"), "\n") {
		parts := conditionLine.FindStringSubmatch(line)
		if parts == nil {
			return nil, fmt.Errorf("%q is neither JSONPATH=VALUE nor JSONPATH~REGEXP", line)
		}
		path, pattern := parts[1], parts[3]
		if parts[2] == "=" {
			pattern = "^" + regexp.QuoteMeta(pattern) + "$"
		}
		want, err := regexp.Compile(pattern)
		if err = errors.Join(err, jsonpath.New("").Parse(path)); err != nil {
			return nil, fmt.Errorf("%q: %w", line, err)
		}
		parsed = append(parsed, condition{path, want})
	}
	return parsed, nil
}

func (cs *conditions) UnmarshalJSON(data []byte) (err error) {
	var text string
	if err = json.Unmarshal(data, &text); err == nil {
		*cs, err = parseConditions(text)
	}
	return err
}

// check returns an error for each condition that is not true of the pod.
func (cs conditions) check(pod *corev1.Pod) (unmet error) {
	object, err := runtime.DefaultUnstructuredConverter.ToUnstructured(pod)
	if err != nil {
		return err
	}
	for _, c := range cs {
		path := jsonpath.New("").AllowMissingKeys(true)
		var got strings.Builder
		if err := errors.Join(path.Parse(c.path), path.Execute(&got, object)); err != nil || !c.want.MatchString(got.String()) {
			unmet = errors.Join(unmet, err, fmt.Errorf("%s is %.300q, want %s", c.path, &got, c.want))
		}
	}
	return unmet
}
