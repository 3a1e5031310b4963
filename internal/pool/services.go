package pool

import (
	"context"
	"fmt"
	"net"
	"net/netip"

	"github.com/vmpool/vmpool/api"
	"github.com/vmpool/vmpool/internal/pool/backend"
	"github.com/vmpool/vmpool/internal/pool/enrolment"
	"github.com/vmpool/vmpool/internal/pool/servingcert"
	"github.com/vmpool/vmpool/internal/pool/webhook"
	"github.com/vmpool/vmpool/kubelet/server"
)

// service is something that every replica serves on a TCP port.
type service struct {
	name  string
	port  uint16
	serve func(context.Context, net.Listener) error
}

func (r *replica) services(ctx context.Context) ([]service, error) {
	kubeletAPI, err := r.newKubeletAPI(ctx)
	if err != nil {
		return nil, fmt.Errorf("set up the kubelet API: %w", err)
	}
	services := []service{
		{"enrolment", r.Ports.Enrolment, r.serveEnrolment},
		{"the kubelet API", r.Ports.Kubelet, kubeletAPI.Serve},
	}
	if r.Gateways {
		services = append(services, service{"gateways", r.Ports.Gateway, r.gateways.Serve})
	}
	if r.WebhookService != "" {
		services = append(services, service{"the webhook", r.Ports.Webhook, r.serveWebhook})
	}
	return services, nil
}

func (r *replica) listen(name string, port uint16) (net.Listener, error) {
	listener, err := net.Listen("tcp", netip.AddrPortFrom(r.Address, port).String())
	if err != nil {
		return nil, fmt.Errorf("serve %s: %w", name, err)
	}
	return listener, nil
}

func (r *replica) newKubeletAPI(ctx context.Context) (*server.Server, error) {
	settings := r.KubeletAPI
	certificates, err := servingcert.Start(ctx, servingcert.Config{
		Client: r.clients.review, NodeName: api.NodeName(r.Pool), Address: r.Address,
		CertFile: settings.CertFile, KeyFile: settings.KeyFile, RequestCSR: settings.RequestCSR, ApproveCSR: settings.ApproveCSR,
		Logger: r.Logger, Registerer: r.registry,
	})
	if err != nil {
		return nil, err
	}
	return server.New(server.Config{
		Client: r.clients.review, NodeName: api.NodeName(r.Pool),
		ClientCAFile: settings.ClientCAFile, GetCertificate: certificates.GetCertificate,
		Backend: backend.Backend{Cache: r.pods, Hosts: r.hosts, Fleet: r.fleet, Logger: r.Logger},
		Logger:  r.Logger, Registerer: r.registry,
	})
}

func (r *replica) serveEnrolment(ctx context.Context, listener net.Listener) error {
	return enrolment.Serve(ctx, listener, enrolment.Config{
		Keys: r.keys, Hosts: r.clients.hosts, Seeds: r.liveSeeds, NodeAddresses: r.nodeAddresses,
		CertificateLifetime: r.HostCertificateLifetime, TokenLifetime: r.JoinTokenLifetime,
		Recorder: r.recorder, Logger: r.Logger, Registerer: r.registry,
	})
}

func (r *replica) serveWebhook(ctx context.Context, listener net.Listener) error {
	return webhook.Serve(ctx, listener, webhook.Config{
		Client: r.clients.review, Pool: r.Pool, NodeLabels: r.node.Labels(), CABundle: r.keys.CAPEM(),
		GetCertificate: r.keys.ServingCertificate(fmt.Sprintf("%s.%s.svc", r.WebhookService, r.Namespace)),
		Logger:         r.Logger, Registerer: r.registry,
	})
}
