package fit

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/api/equality"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/selection"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/utils/ptr"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/scheduler"
)

const (
	liftedVersion = 1
	// maxRules bounds the work of one placement, which checks each rule against each pod of the pool.
	maxRules = 32
)

// lifted is the value of api.AnnotationHostRules.
type lifted struct {
	Version  int                               `json:"version"`
	Affinity []corev1.PodAffinityTerm          `json:"podAffinity,omitempty"`
	Spreads  []corev1.TopologySpreadConstraint `json:"topologySpreadConstraints,omitempty"`
}

func liftedOf(pod *corev1.Pod) (lifted, error) {
	text, set := pod.Annotations[api.AnnotationHostRules]
	if !set {
		return lifted{Version: liftedVersion}, nil
	}
	var l lifted
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&l)
	// An unknown field does not keep the version from being read, and that says more.
	if l.Version > liftedVersion || err == nil && l.Version != liftedVersion {
		err = fmt.Errorf("its version is %d, and this release reads %d", l.Version, liftedVersion)
	}
	if err != nil {
		return lifted{}, fmt.Errorf("the annotation %s cannot be read: %w", api.AnnotationHostRules, err)
	}
	return l, nil
}

// Lift moves the rules that kube-scheduler would find unmet on the pool's Node, for lack of a label,
// out of a new pod's spec and into an annotation. It reports whether it changed the pod. One with a
// faulty rule is left for the API server to refuse.
func Lift(pod *corev1.Pod, nodeLabels map[string]string) bool {
	l, err := liftedOf(pod)
	if _, rulesErr := rulesOf(pod, nodeLabels); err != nil || rulesErr != nil {
		return false
	}
	changed := false
	if affinity := pod.Spec.Affinity; affinity != nil && affinity.PodAffinity != nil {
		required := &affinity.PodAffinity.RequiredDuringSchedulingIgnoredDuringExecution
		*required = slices.DeleteFunc(*required, func(term corev1.PodAffinityTerm) bool {
			if !ofHosts(term.TopologyKey, nodeLabels) {
				return false
			}
			l.Affinity, changed = appendNew(l.Affinity, term), true
			return true
		})
	}
	pod.Spec.TopologySpreadConstraints = slices.DeleteFunc(pod.Spec.TopologySpreadConstraints, func(spread corev1.TopologySpreadConstraint) bool {
		if !ofHosts(spread.TopologyKey, nodeLabels) || spread.WhenUnsatisfiable != corev1.DoNotSchedule {
			return false
		}
		l.Spreads, changed = appendNew(l.Spreads, spread), true
		return true
	})
	if changed {
		text, _ := json.Marshal(l) // These types always encode.
		metav1.SetMetaDataAnnotation(&pod.ObjectMeta, api.AnnotationHostRules, string(text))
	}
	return changed
}

func appendNew[T any](list []T, item T) []T {
	if slices.ContainsFunc(list, func(other T) bool { return equality.Semantic.DeepEqual(other, item) }) {
		return list
	}
	return append(list, item)
}

func ofHosts(key string, nodeLabels map[string]string) bool {
	_, onNode := nodeLabels[key]
	return !onNode
}

// reader collects a pod's rules, and what is wrong with them.
type reader struct {
	pod        *corev1.Pod
	nodeLabels map[string]string
	count      int
	err        error
}

func rulesOf(pod *corev1.Pod, nodeLabels map[string]string) (scheduler.Rules, error) {
	l, err := liftedOf(pod)
	r := &reader{pod: pod, nodeLabels: nodeLabels, err: err}
	affinity := ptr.Deref(pod.Spec.Affinity, corev1.Affinity{})
	towards, away := ptr.Deref(affinity.PodAffinity, corev1.PodAffinity{}), ptr.Deref(affinity.PodAntiAffinity, corev1.PodAntiAffinity{})
	rules := scheduler.Rules{
		AntiAffinity: r.terms(away.RequiredDuringSchedulingIgnoredDuringExecution),
		Affinity:     r.terms(slices.Concat(towards.RequiredDuringSchedulingIgnoredDuringExecution, l.Affinity)),
		Spreads:      r.spreads(slices.Concat(pod.Spec.TopologySpreadConstraints, l.Spreads)),
		Preferred: slices.Concat(
			r.preferences(towards.PreferredDuringSchedulingIgnoredDuringExecution, 1),
			r.preferences(away.PreferredDuringSchedulingIgnoredDuringExecution, -1)),
	}
	return rules, r.err
}

func (r *reader) terms(all []corev1.PodAffinityTerm) (terms []scheduler.Term) {
	for _, given := range all {
		if term, ok := r.term(given); ok {
			terms = append(terms, term)
		}
	}
	return terms
}

func (r *reader) preferences(all []corev1.WeightedPodAffinityTerm, sign int64) (preferences []scheduler.Preference) {
	for _, given := range all {
		if term, ok := r.term(given.PodAffinityTerm); ok {
			preferences = append(preferences, scheduler.Preference{Term: term, Weight: sign * int64(given.Weight)})
		}
	}
	return preferences
}

func (r *reader) spreads(all []corev1.TopologySpreadConstraint) (rules []scheduler.SpreadRule) {
	for _, given := range all {
		term, ok := r.term(corev1.PodAffinityTerm{TopologyKey: given.TopologyKey, LabelSelector: given.LabelSelector, MatchLabelKeys: given.MatchLabelKeys})
		if !ok {
			continue
		}
		if err := checkSpread(given); err != nil {
			r.fail(given.TopologyKey, err)
			continue
		}
		rules = append(rules, scheduler.SpreadRule{
			Term: term, MaxSkew: int(given.MaxSkew), MinDomains: int(ptr.Deref(given.MinDomains, 1)),
			Required:  given.WhenUnsatisfiable == corev1.DoNotSchedule,
			AnyHost:   ptr.Deref(given.NodeAffinityPolicy, "") == corev1.NodeInclusionPolicyIgnore,
			ReadyOnly: ptr.Deref(given.NodeTaintsPolicy, "") == corev1.NodeInclusionPolicyHonor,
		})
	}
	return rules
}

// checkSpread stands in for the API server, which never sees a rule that is lifted.
func checkSpread(given corev1.TopologySpreadConstraint) error {
	for _, policy := range []*corev1.NodeInclusionPolicy{given.NodeAffinityPolicy, given.NodeTaintsPolicy} {
		if policy != nil && *policy != corev1.NodeInclusionPolicyHonor && *policy != corev1.NodeInclusionPolicyIgnore {
			return fmt.Errorf("the policy %.64q is neither Honor nor Ignore", *policy)
		}
	}
	switch {
	case given.MaxSkew < 1 || ptr.Deref(given.MinDomains, 1) < 1:
		return errors.New("maxSkew and minDomains must be at least 1")
	case given.WhenUnsatisfiable != corev1.DoNotSchedule && given.WhenUnsatisfiable != corev1.ScheduleAnyway:
		return fmt.Errorf("whenUnsatisfiable is %.64q, and neither DoNotSchedule nor ScheduleAnyway", given.WhenUnsatisfiable)
	}
	return nil
}

func (r *reader) fail(key string, err error) {
	r.err = cmp.Or(r.err, fmt.Errorf("the affinity or spread rule on %.64q: %w", key, err))
}

// term is not ok if the term is faulty, or is not the pool's to apply.
func (r *reader) term(given corev1.PodAffinityTerm) (term scheduler.Term, ok bool) {
	if !ofHosts(given.TopologyKey, r.nodeLabels) {
		return term, false
	}
	var err error
	if r.count++; r.count > maxRules {
		err = fmt.Errorf("a pod may have %d such rules at most", maxRules)
	} else {
		term, err = readTerm(r.pod, given)
	}
	if err != nil {
		r.fail(given.TopologyKey, err)
	}
	return term, err == nil
}

func readTerm(pod *corev1.Pod, given corev1.PodAffinityTerm) (term scheduler.Term, err error) {
	if faults := validation.IsQualifiedName(given.TopologyKey); len(faults) > 0 {
		return term, fmt.Errorf("topologyKey is no label's key: %s", faults[0])
	}
	term.Key, term.Namespaces = given.TopologyKey, given.Namespaces
	if given.NamespaceSelector != nil {
		if term.NamespaceSelector, err = metav1.LabelSelectorAsSelector(given.NamespaceSelector); err != nil {
			return term, err
		}
	} else if len(term.Namespaces) == 0 {
		term.Namespaces = []string{pod.Namespace}
	}
	if given.LabelSelector == nil {
		return term, nil
	}
	if term.Pods, err = metav1.LabelSelectorAsSelector(given.LabelSelector); err != nil {
		return term, err
	}
	// The API server merges these keys into the selector, but only of a rule that it sees.
	merge := func(keys []string, operator selection.Operator) error {
		for _, key := range keys {
			value, labelled := pod.Labels[key]
			merged := slices.ContainsFunc(given.LabelSelector.MatchExpressions, func(e metav1.LabelSelectorRequirement) bool { return e.Key == key })
			if !labelled || merged {
				continue
			}
			requirement, err := labels.NewRequirement(key, operator, []string{value})
			if err != nil {
				return err
			}
			term.Pods = term.Pods.Add(*requirement)
		}
		return nil
	}
	err = errors.Join(merge(given.MatchLabelKeys, selection.In), merge(given.MismatchLabelKeys, selection.NotIn))
	return term, err
}
