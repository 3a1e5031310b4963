package enrolment

import (
	"time"

	snapshotv1 "github.com/vmpool/vmpool/api/snapshot/v1"
	"github.com/vmpool/vmpool/snapshot/peer"
)

// grantLifetime covers a slow transfer, and a host that retries one while no controller leads.
const grantLifetime = time.Hour

// Grant lets the named host read one subject from its peers for the next hour.
func (k *Keys) Grant(subject *snapshotv1.Subject, host string) (*snapshotv1.Grant, error) {
	certificate, err := k.controller()
	if err != nil {
		return nil, err
	}
	return peer.Sign(certificate, subject, host, time.Now().Add(grantLifetime))
}
