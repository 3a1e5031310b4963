package fullvm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"time"

	"al.essio.dev/pkg/shellescape"
	"golang.org/x/crypto/ssh"

	guestv1 "github.com/vmpool/vmpool/api/guest/v1"
	podv1 "github.com/vmpool/vmpool/api/pod/v1"
	"github.com/vmpool/vmpool/internal/guestlink"
)

const (
	sshPort      = 22
	loginTimeout = time.Minute
	// maxGuestText bounds what a guest's server can put into an error.
	maxGuestText = 512
)

// login returns a connection that ends with ctx.
func (v *vm) login(ctx context.Context) (_ *ssh.Client, err error) {
	user := v.pod().Machine.DiskBoot.GetSshUser()
	defer func() {
		result := "ok"
		if err != nil {
			result, err = "error", fmt.Errorf("log in to the guest over SSH as %s, which takes cloud-init and a running sshd: %.*s", user, maxGuestText, err.Error())
		}
		v.host.logins.WithLabelValues(result).Inc()
	}()
	own, err := v.readNotes()
	if err != nil {
		return nil, err
	}
	signer, err := own.signer()
	if err != nil {
		return nil, err
	}
	conn, err := v.dial(ctx, sshPort)
	if err != nil {
		return nil, err
	}
	defer time.AfterFunc(loginTimeout, func() { conn.Close() }).Stop()
	client, channels, requests, err := ssh.NewClientConn(conn, conn.RemoteAddr().String(), &ssh.ClientConfig{
		User: user, Auth: []ssh.AuthMethod{ssh.PublicKeys(signer)},
		// The connection is bound to the guest's tap, so there is nobody else that it could reach.
		HostKeyCallback: ssh.InsecureIgnoreHostKey(),
	})
	if err != nil {
		return nil, err
	}
	return ssh.NewClient(client, channels, requests), nil
}

func (v *vm) exec(st *stream, exec *podv1.StreamTarget_Exec) (int32, error) {
	line, err := commandLine(exec.Command, v.pod().Machine.DiskBoot.GetProfile())
	if err != nil {
		return 0, guestlink.Errorf(guestv1.Error_CODE_INVALID, "%v", err)
	}
	client, err := v.login(st.ctx)
	if err != nil {
		return 0, err
	}
	defer client.Close()
	err = runRemotely(client, st, line, exec)
	if exit, exited := errors.AsType[*ssh.ExitError](err); exited {
		return int32(exit.ExitStatus()), nil
	} else if err != nil {
		return 0, fmt.Errorf("run the command over SSH: %.*s", maxGuestText, err.Error())
	}
	return 0, nil
}

func runRemotely(client *ssh.Client, st *stream, line string, exec *podv1.StreamTarget_Exec) error {
	session, err := client.NewSession()
	if err != nil {
		return err
	}
	session.Stdout, session.Stderr = st.stdout(), st.stderr()
	// With Stdin set, Wait would also wait for the user's next key.
	input, err := session.StdinPipe()
	if err != nil {
		return err
	}
	if exec.Tty {
		if err := session.RequestPty("xterm", 24, 80, nil); err != nil {
			return err
		}
	}
	if err := session.Start(line); err != nil {
		return err
	}
	go func() {
		defer input.Close()
		if exec.Stdin {
			_, _ = io.Copy(input, st.stdin)
		}
	}()
	go func() {
		for {
			select {
			case size := <-st.resizes:
				_ = session.WindowChange(int(size.GetRows()), int(size.GetColumns()))
			case <-st.over:
				return
			}
		}
	}()
	return session.Wait()
}

var plainOnWindows = regexp.MustCompile(`^[-A-Za-z0-9_./:\\]+$`)

// commandLine quotes a command for the shell that SSH hands it to, so that each word stays one word.
func commandLine(command []string, profile podv1.DiskBoot_Profile) (string, error) {
	if len(command) == 0 {
		return "", errors.New("there is no command")
	}
	words := make([]string, len(command))
	for i, word := range command {
		switch {
		case strings.ContainsRune(word, 0):
			return "", errors.New("a command cannot have a NUL")
		case profile != podv1.DiskBoot_PROFILE_WINDOWS:
			words[i] = shellescape.Quote(word)
		case plainOnWindows.MatchString(word):
			words[i] = word
		case strings.ContainsAny(word, "\"%\r\n"):
			return "", fmt.Errorf("cmd.exe cannot be given %.64q unchanged: leave out quotes, %% and line breaks, or send a script on stdin", word)
		default:
			// Backslashes before the closing quote would escape it.
			words[i] = `"` + word + word[len(strings.TrimRight(word, `\`)):] + `"`
		}
	}
	if profile != podv1.DiskBoot_PROFILE_WINDOWS {
		// With this a first word such as "if" or "a=b" is a program's name too.
		return "exec " + strings.Join(words, " "), nil
	}
	return strings.Join(words, " "), nil
}
