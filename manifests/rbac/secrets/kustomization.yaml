# Classes that name a provisioner secret. This reads any Secret in the cluster: if your classes name a fixed one,
# grant `get` on that name with a Role in its namespace instead.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: ClusterRole, name: csi-provisioner}
    patch: |-
      - op: add
        path: /rules/-
        value: {apiGroups: [""], resources: [secrets], verbs: [get]}
