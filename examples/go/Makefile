# Builds build/client with Debian's Go libraries, which are in GOPATH form.
BUILD ?= $(CURDIR)/build
PROTOS := stagemesh/v1/chunk.proto stagemesh/v1/mesh.proto
# The contracts name no Go package, so each program chooses its own.
PACKAGE := $(foreach file,$(PROTOS),--go_opt=M$(file)=example/stagemeshv1 --go-grpc_opt=M$(file)=example/stagemeshv1)

$(BUILD)/client: main.go $(addprefix ../../protos/,$(PROTOS))
	mkdir -p $(BUILD)/src
	protoc -I../../protos --go_out=$(BUILD)/src --go-grpc_out=$(BUILD)/src $(PACKAGE) $(PROTOS)
	GO111MODULE=off GOPATH=$(BUILD):/usr/share/gocode go build -o $@ main.go
