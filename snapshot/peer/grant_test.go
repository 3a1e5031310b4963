package peer

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/internal/pki"
)

func TestCheckGrant(t *testing.T) {
	p, now, subject, controller := newPool(t), time.Now(), imageSubject("example.test/a:1"), pki.Controller(poolName)
	later := now.Add(time.Hour)
	altered := p.sign(controller, subject, "a", later)
	altered.Claims = p.sign(controller, imageSubject("example.test/b:1"), "a", later).Claims
	restricted := imageSubject("example.test/a:1")
	restricted.ProtoReflect().SetUnknown([]byte{15 << 3, 1})

	for name, test := range map[string]struct {
		grant   *snapshotv1.Grant
		refusal string
	}{
		"in force":                      {grant: p.sign(controller, subject, "a", later)},
		"expired within the clock skew": {grant: p.sign(controller, subject, "a", now.Add(time.Minute-clockSkew))},
		"expired":                       {p.sign(controller, subject, "a", now.Add(-time.Minute-clockSkew)), "the grant expired"},
		"for another host":              {p.sign(controller, subject, "b", later), `for host "b", not "a"`},
		"signed by a host":              {p.sign(pki.Host(poolName, "a"), subject, "a", later), "not from a controller"},
		"signed by a gateway":           {p.sign(pki.Gateway(poolName), subject, "a", later), "not from a controller"},
		"of another pool":               {p.sign(pki.Controller("red"), subject, "a", later), "not from a controller"},
		"under another CA":              {newPool(t).sign(controller, subject, "a", later), "not from a controller"},
		"with other claims":             {altered, "signature does not match"},
		"of a later release":            {p.sign(controller, restricted, "a", later), "too old for the grant"},
		"empty":                         {&snapshotv1.Grant{}, "not from a controller"},
		"absent":                        {nil, "no grant"},
	} {
		t.Run(name, func(t *testing.T) {
			claims, err := checkGrant(p.trust, test.grant, "a", now)
			if test.refusal != "" {
				assert.ErrorContains(t, err, test.refusal)
				return
			}
			require.NoError(t, err)
			assert.True(t, proto.Equal(subject, claims.GetSubject()))
		})
	}
}

func TestSignNeedsASubjectAndAGrantee(t *testing.T) {
	certificate, err := newPool(t).authority.Own(pki.Controller(poolName))()
	require.NoError(t, err)
	_, err = Sign(certificate, nil, "a", time.Now())
	assert.ErrorContains(t, err, "needs a subject")
	_, err = Sign(certificate, imageSubject("example.test/a:1"), "", time.Now())
	assert.ErrorContains(t, err, "a grantee")
}
