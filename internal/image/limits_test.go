package image

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/vmpool/vmpool/internal/image/imagetest"
)

func TestAPodsSlowImagesLeaveADownloadToOthers(t *testing.T) {
	slow, quick, store := startRegistry(t, httptest.NewServer), startRegistry(t, httptest.NewServer), openStore(t, Config{})
	var names []string
	for i := range parallelBuilds + 1 {
		names = append(names, slow.push(t, fmt.Sprint("slow:", i), textImage(t, fmt.Sprint(i))))
	}
	slow.intercept(func(_ http.ResponseWriter, request *http.Request) bool {
		held := strings.Contains(request.URL.Path, "/blobs/")
		if held {
			<-request.Context().Done()
		}
		return held
	})
	ctx, cancel := context.WithCancel(t.Context())
	var pulls sync.WaitGroup
	for _, name := range names {
		pulls.Go(func() {
			_, err := store.Pull(ctx, "greedy", spec(name, always))
			assert.ErrorIs(t, err, context.Canceled)
		})
	}
	require.Eventually(t, func() bool {
		store.shares.mu.Lock()
		defer store.shares.mu.Unlock()
		own := store.shares.byOwner["greedy"]
		return own != nil && own.users == len(names) && len(store.buildSlots) == pullsPerOwner
	}, time.Minute, 5*time.Millisecond)

	assert.True(t, mustPull(t, store, "other", spec(quick.push(t, "quick:1", textImage(t, "quick")), always)).Downloaded)
	cancel()
	pulls.Wait()
	assert.Empty(t, store.shares.byOwner)
}

func TestAConfigurationMayHaveItsLimitAndNoMore(t *testing.T) {
	registry, store := startRegistry(t, httptest.NewServer), openStore(t, Config{})
	push := func(bytes int) string {
		const terminators = 4 // of the variable, the user, the directory and the signal
		config := v1.Config{Env: []string{strings.Repeat("x", bytes-terminators)}}
		return registry.push(t, "app:1", imagetest.Image(t, config, imagetest.Tar(t, imagetest.File("text", "x"))))
	}
	assert.Len(t, mustPull(t, store, "pod", spec(push(maxRunConfigBytes), always)).Config.Env, 1)
	assert.ErrorContains(t, pullError(t, store, spec(push(maxRunConfigBytes+1), always)), "take 131073 bytes, and the limit is 131072")
}
