# The permissions that provisioning and deletion use. Each folder here is a component with the permissions of one more feature.
# Set a namespace and a namePrefix of your driver's: two installs with one ClusterRoleBinding name overwrite each other.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rbac.yaml
