package tracing

import (
	"errors"
	"net/url"
	"strconv"
)

// Settings are the operator's choices.
type Settings struct {
	// Endpoint is empty while tracing is off.
	Endpoint Endpoint
	// SampleRatio is the share that is kept of the traces which begin in this process.
	SampleRatio float64
}

// Endpoint is the URL of a collector that takes OTLP over gRPC.
type Endpoint string

// ParseEndpoint takes an http or https URL of a host and a port, or nothing.
func ParseEndpoint(text string) (Endpoint, error) {
	if text == "" {
		return "", nil
	}
	wrong := errors.New("write the collector's OTLP/gRPC address as http://HOST:PORT or https://HOST:PORT, such as http://192.0.2.1:4317")
	parsed, err := url.Parse(text)
	if err != nil || parsed.Scheme != "http" && parsed.Scheme != "https" || parsed.Hostname() == "" {
		return "", wrong
	}
	if parsed.User != nil {
		return "", errors.New("leave the credentials out, and give them in the variable OTEL_EXPORTER_OTLP_HEADERS")
	}
	port, err := strconv.ParseUint(parsed.Port(), 10, 16)
	if err != nil || port == 0 || parsed.Path != "" && parsed.Path != "/" || parsed.RawQuery != "" || parsed.Fragment != "" {
		return "", wrong
	}
	return Endpoint(parsed.Scheme + "://" + parsed.Host), nil
}

// ParseSampleRatio takes a number from 0 to 1.
func ParseSampleRatio(text string) (float64, error) {
	if ratio, err := strconv.ParseFloat(text, 64); err == nil && ratio >= 0 && ratio <= 1 {
		return ratio, nil
	}
	return 0, errors.New("write a share from 0 to 1, such as 0.1")
}
