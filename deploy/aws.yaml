# What cluster.yaml needs in an AWS account: a role for the head, one for the workers, and a security group.
# A CloudFormation template. Give the stack the name that is `cluster_name` there. See docs/clusters.md.
AWSTemplateFormatVersion: "2010-09-09"
Description: Roles and a security group for a tunesemble cluster

Parameters:
  Bucket:
    Type: String
    Description: The name of the bucket for study folders and data. The nodes can reach no other.
  Vpc:
    Type: AWS::EC2::VPC::Id
    Description: A network with a public subnet, such as the region's default one.
  YourAddress:
    Type: String
    Description: Where SSH may come from, such as 203.0.113.7/32.
    AllowedPattern: '^[0-9.]+/(1[6-9]|2[0-9]|3[0-2])$'

Resources:
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from one address, and all traffic between the nodes
      VpcId: {Ref: Vpc}
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: YourAddress}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [Group, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [Group, GroupId]}
      IpProtocol: "-1"

  UseTheBucket:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:ListBucketMultipartUploads]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {Fn::Sub: "arn:${AWS::Partition}:s3:::${Bucket}/*"}

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: {Fn::Sub: "${AWS::StackName}-worker"}
      Roles: [{Ref: WorkerRole}]

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: FindNodes
                Effect: Allow
                Action: ec2:DescribeInstances
                Resource: "*"  # AWS allows nothing narrower.
              - Sid: LaunchNodesOfThisCluster
                Effect: Allow
                Action: ec2:RunInstances
                Resource: {Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {aws:RequestTag/ray-cluster-name: {Ref: AWS::StackName}}}
              - Sid: WhatALaunchUses
                Effect: Allow
                Action: ec2:RunInstances
                Resource:
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}::image/*"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:security-group/${Group.GroupId}"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:subnet/*"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:network-interface/*"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:volume/*"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:key-pair/*"
                  - Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:spot-instances-request/*"
              - Sid: TagAtLaunch
                Effect: Allow
                Action: ec2:CreateTags
                Resource: {Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {ec2:CreateAction: RunInstances}}
              - Sid: ManageNodesOfThisCluster
                Effect: Allow
                Action: [ec2:CreateTags, ec2:TerminateInstances]
                Resource: {Fn::Sub: "arn:${AWS::Partition}:ec2:${AWS::Region}:${AWS::AccountId}:instance/*"}
                Condition: {StringEquals: {aws:ResourceTag/ray-cluster-name: {Ref: AWS::StackName}}}
              - Sid: GiveWorkersTheirRole
                Effect: Allow
                Action: iam:PassRole
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}
                Condition: {StringEquals: {iam:PassedToService: ec2.amazonaws.com}}
              - Sid: AnAccountsFirstSpotNode
                Effect: Allow
                Action: iam:CreateServiceLinkedRole
                Resource: {Fn::Sub: "arn:${AWS::Partition}:iam::${AWS::AccountId}:role/aws-service-role/spot.amazonaws.com/*"}
                Condition: {StringEquals: {iam:AWSServiceName: spot.amazonaws.com}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties:
      InstanceProfileName: {Fn::Sub: "${AWS::StackName}-head"}
      Roles: [{Ref: HeadRole}]

Outputs:
  SecurityGroupId:
    Description: For YOUR-SECURITY-GROUP-ID in cluster.yaml
    Value: {Fn::GetAtt: [Group, GroupId]}
