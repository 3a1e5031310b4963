// Command server is what the conformance cases probe. It is healthy over HTTP, HTTPS, TCP and gRPC
// until /fail is requested.
package main

import (
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"sync"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
)

func listen(port int) net.Listener {
	listener, err := net.Listen("tcp", fmt.Sprint(":", port))
	if err != nil {
		log.Fatal(err)
	}
	return listener
}

func main() {
	var (
		mu     sync.Mutex
		failed bool
		hooks  string
	)
	// The cases wait for the last of these.
	plainTCP, forGRPC, forHTTPS, forHTTP := listen(7070), listen(9090), listen(8443), listen(8080)
	grpcHealth := health.NewServer()
	grpcHealth.SetServingStatus("app", grpc_health_v1.HealthCheckResponse_SERVING)

	handler := http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		switch request.URL.Path {
		case "/health":
			if failed || request.Host != "app.test" || request.Header.Get("X-Token") != "open" {
				w.WriteHeader(http.StatusServiceUnavailable)
			}
		case "/redirect":
			http.Redirect(w, request, request.FormValue("to"), http.StatusFound)
		case "/hooks":
			hooks += request.FormValue("add")
			fmt.Fprintln(w, hooks)
		case "/fail":
			failed = true
			grpcHealth.SetServingStatus("app", grpc_health_v1.HealthCheckResponse_NOT_SERVING)
			_ = plainTCP.Close()
		default:
			http.NotFound(w, request)
		}
	})
	(&httptest.Server{Listener: forHTTP, Config: &http.Server{Handler: handler}}).Start()
	quiet := log.New(io.Discard, "", 0)
	(&httptest.Server{Listener: forHTTPS, Config: &http.Server{Handler: handler, ErrorLog: quiet}}).StartTLS()

	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, grpcHealth)
	log.Fatal(server.Serve(forGRPC))
}
