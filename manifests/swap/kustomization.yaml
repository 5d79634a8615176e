# Replaces the Go sidecar's image, from whichever registry, and changes nothing else. Removing it is the rollback.
# The kustomization that uses it says where localhost/csi-provisioner really is, as ../gke-pd does.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
images:
  - name: .*/(csi|external)-provisioner
    newName: localhost/csi-provisioner
    # Also drops a digest, which would name the Go image.
    newTag: unset
